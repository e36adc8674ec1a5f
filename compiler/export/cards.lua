-- Model cards: the README.md of each adapter that a run writes, and of whatever is exported from them.
local files = require "native.files"
local folders = require "plan.adapter_folders"
local instructions = require "export.instructions"
local json = require "native.json"
local manifests = require "plan.manifest"
local settings = require "review.settings"

local cards = {}

local TRAINING, MAX_CARD_BYTES = "\n## Training", 1 << 24
local RANDOM_NOTICE = "This adapter was trained on random weights, to rehearse a job. It has no other use.\n"
-- Settings that change neither fingerprint, so that equal runs get equal cards.
local UNLISTED = {
  output = true, ["train.keep"] = true, ["train.save_every"] = true, ["train.eval_every"] = true,
}

---An indented block, in which Markdown and HTML are plain text. JSON keeps each value on its line.
---@param values table<string, any>
---@return string
local function listing(values)
  local lines = {}
  for _, key in ipairs(json.keys(values)) do
    local is_listed = not UNLISTED[key] and not (key:find "^model%.config%." or key:find "teacher%.config%.")
    lines[#lines + 1] = is_listed and ("    %s = %s\n"):format(key, json.encode(values[key])) or nil
  end
  return table.concat(lines)
end

---@param text string a listing
---@return string text with its paths fit to publish
local function with_public_paths(text)
  return (text:gsub("\n(    [^ ]-([%w_]+) = )([^\n]*)", function(start, key, value)
    if manifests.PATH_KEYS[key] or key == "source" then
      return "\n" .. start .. json.encode(manifests.with_paths(json.decode(value), folders.public, true))
    end
  end))
end

---The hub refuses a base_model that is not one of its ids.
---@param library string
---@param model Model
---@param relation string
---@return string
local function front_matter(library, model, relation)
  local id, task = model.source.id, model.scoring and "text-classification" or "text-generation"
  local base = id and ("base_model: %s\nbase_model_relation: %s\n"):format(json.encode(id), relation) or ""
  local format = "---\n%slibrary_name: %s\npipeline_tag: %s\ntags: [qlc, lora]\n---\n\n"
  return format:format(base, library, task)
end

---@param plan Reviewed
---@return string
local function training_section(plan)
  local manifest = plan.manifest
  local data = manifest.summary.data
  local facts = {
    steps = manifest.training.steps, examples = data.examples,
    trained_tokens = not manifest.training.sampling and data.trained_tokens or nil,
    device = manifest.device.name, precision = manifest.device.precision,
  }
  local fingerprints = { tokens = manifest.tokens.hash }
  for name, value in pairs(manifest.fingerprints) do
    fingerprints[name] = value
  end
  local format = "%s\n\nThe recipe, with its defaults:\n\n%s\nThe whole run, as planned:\n\n%s"
    .. "\nFingerprints:\n\n%s"
  local recipe = listing((settings.values_of(plan)))
  return with_public_paths(format:format(TRAINING, recipe, listing(facts), listing(fingerprints)))
end

---Adds a card to the files of every adapter that the plan's run will write.
---@param job Job
---@param plan Reviewed
function cards.attach(job, plan)
  local manifest, training, loading = plan.manifest, training_section(plan), instructions(job, plan.manifest)
  local function add(name, texts)
    texts["README.md"] = front_matter("peft", job.model, "adapter") .. ("# %s\n\n"):format(name)
      .. ((manifest.model.weights or (manifest.teacher or {}).weights) and RANDOM_NOTICE .. "\n" or "")
      .. "A LoRA adapter made by qlc.\n\n" .. loading(name) .. training
  end
  for name, texts in pairs(manifest.adapter_files) do
    add(name, texts)
  end
  if manifest.stack and manifest.stack.files then
    add("stack", manifest.stack.files)
  end
end

---Each adapter's own card says how it was trained, whatever recipe it is exported through.
---@param job Job
---@param facts table<string, any> about the export
---@return string
local function provenance(job, facts)
  local source, sections = job.model.source, {}
  facts.model = source.id or files.absolute(source.folder):match "[^/]*$"
  facts["model.commit"] = source.commit
  for index, adapter in ipairs(job.adapters) do
    facts["adapters." .. adapter.name .. ".hash"] = adapter.hash
    local path = files.join(job.loras[index].folder, "README.md")
    local training = files.exists(path)
      and files.read(path, MAX_CARD_BYTES):match(TRAINING .. "(\n\nThe recipe.*)")
    sections[#sections + 1] = training and ("%s of %s%s"):format(TRAINING, adapter.name, training) or nil
  end
  return listing(facts) .. with_public_paths(table.concat(sections))
end

---@param job Job
---@param dtype string
---@return string
function cards.merged(job, dtype)
  local quantized = job.model.quantized and job.model.quantized[1] or job.recipe.settings.quant
  local base = quantized.kind == "none" and "the original weights"
    or ("the base as training saw it: in %s, and then dequantized"):format(quantized.kind)
  return front_matter("transformers", job.model, "finetune") .. "# Merged model\n\n"
    .. ("Made by qlc, which merged its adapters into %s.\n\n"):format(base)
    .. provenance(job, { dtype = dtype })
end

---@param job Job
---@return string
function cards.gguf(job)
  return "# GGUF adapter\n\nMade by qlc, for a GGUF file of its base model.\n\n" .. provenance(job, {})
end

return cards
