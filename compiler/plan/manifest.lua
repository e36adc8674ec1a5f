-- The plan's manifest: the resolved recipe, the inputs' hashes, the settings of the run, and its summary.
local definition = require "job.definition"
local files = require "native.files"
local fingerprints = require "job.fingerprints"
local folders = require "plan.adapter_folders"
local fused = require "adapters.fused"
local json = require "native.json"
local layouts = require "planner.layouts"
local prefixes = require "planner.prefixes"
local rollouts = require "job.rollouts"
local training_of = require "job.training"
local unread = require "models.unread"
local with = require "host.with"

local manifests = {}

---@param path string
---@return string[]
local function parts_of(path)
  local parts = { path:match "^/" }
  for part in path:gmatch "[^/]+" do
    parts[#parts + 1] = part ~= "." and part or nil
  end
  return parts
end

---@param path string
---@param folder string
---@return string? rest what follows `folder` in `path` as written, if it only leads down from there
local function written_below(path, folder)
  local parts, leading = parts_of(path), parts_of(folder)
  local rest = table.concat(parts, "/", #leading + 1)
  local starts_alike = table.concat(parts, "/", 1, math.min(#leading, #parts)) == table.concat(leading, "/")
  return starts_alike and rest:find "^[^/]" and not ("/" .. rest .. "/"):find "/%.%./" and rest or nil
end

---Gives paths as seen from the plan. So that moving the project changes no byte, a link that leads out of the
---recipe's folder is not followed, and a path that the recipe wrote in full, outside it, stays as it is.
---@param recipe Recipe
---@param plan_folder string
---@return fun(path: string): string
local function path_writer(recipe, plan_folder)
  local home = files.folder(recipe.file)
  return function(path)
    local outside = files.is_outside(path, home)
    local link = outside and written_below(path, home)
    if link then
      return files.join(files.relative(home, plan_folder), link)
    end
    local in_full = path:find "^/" and path:sub(1, #home + 1) ~= home .. "/"
    return outside and in_full and path or files.relative(path, plan_folder)
  end
end

---The recipe's keys that hold paths.
manifests.PATH_KEYS = {
  architecture = true,
  catalogue = true, folder = true, file = true, files = true, eval = true, from = true, output = true,
}

---@param value any
---@param write_path fun(path: string): string
---@param is_path? boolean
---@return any
local function portable(value, write_path, is_path)
  if type(value) == "table" then
    local copy = {}
    for key, item in pairs(value) do
      copy[key] = portable(item, write_path, is_path or manifests.PATH_KEYS[key])
    end
    return copy
  end
  return type(value) == "function" and "function" or is_path and write_path(value) or value
end

manifests.with_paths = portable

---@param job Job
---@param chosen Arrangement
---@param steps integer
---@return number seconds before step 1, for the examples that the run will meet and those held out
local function reference_seconds(job, chosen, steps)
  local global_batch = job.recipe.settings.train.global_batch
  local epoch = job.data_is_assumed and steps or math.ceil(job.data.train.examples / global_batch)
  return (math.min(steps, epoch) + job.data.eval.examples / global_batch) * chosen.reference_s
end

---@param job Job
---@param chosen Arrangement
---@return table[] devices one for each rank
local function devices_of(job, chosen)
  local device, list = job.device, {}
  for rank = 0, chosen.layout.ranks - 1 do
    local index = layouts.stage_of(chosen.layout, rank)
    local stage, lower_bound = chosen.stages[index + 1], 0
    for _, bytes in pairs(stage.peak) do
      lower_bound = lower_bound + bytes
    end
    list[rank + 1] = {
      name = device.name, measured = device.measured,
      stage = index, layers = chosen.digest.stage_layers[index + 1],
      arena_bytes = stage.arenas.device, lower_bound_bytes = lower_bound, peak_bytes = stage.peak,
      reserve_bytes = stage.total_bytes - stage.arenas.device, total_bytes = stage.total_bytes,
      capacity_bytes = device.capacity_bytes or json.null,
      host_bytes = stage.host_bytes, host_capacity_bytes = device.host_capacity_bytes or json.null,
    }
  end
  return list
end

---@param chosen Arrangement
---@return table[]?
local function runners_up_of(chosen)
  local list = {}
  for index, other in ipairs(chosen.runners_up or {}) do
    local entry = with(layouts.axes(other.layout), {
      predicted_tokens_per_s = other.fits and math.floor(chosen.step_tokens / other.step_s + 0.5),
    })
    list[index], entry.fits = entry, other.fits
  end
  return list[1] and list
end

---@param chosen Arrangement
---@return table what its execution fingerprint covers
local function choices_of(chosen)
  local all = { layout = chosen.layout, cuts = chosen.cuts, stages = {} }
  for number, stage in ipairs(chosen.stages) do
    all.stages[number] = stage.choices
  end
  return chosen.layout.ranks > 1 and all or all.stages[1]
end

---@param chosen Arrangement
---@return table?
local function layout_of(chosen)
  local used = {}
  for _, stage in ipairs(chosen.stages) do
    for _, name in ipairs(stage.groups) do
      used[name] = true
    end
  end
  return layouts.for_manifest(chosen.layout, used)
end

---@param model Model
---@param settings table its own, with paths as the plan has them
---@return table
local function model_entry(model, settings)
  return {
    id = settings.id, commit = model.source.commit, folder = settings.folder, weights = settings.weights,
    config = model.config.values, effective_config = model.config.effective,
    stored_as = model.quantized and model.quantized[1].kind,
    renames = model.renames[1] and model.renames, tie = model.tie,
    family_text = model.file and model.file.text,
    known_tensors = unread.known_tensors(model), checked_tensors = unread.checked_tensors(model),
  }
end

---What `qlc explain --json` prints.
---@param job Job
---@param chosen Arrangement
---@param training table
---@return table
local function summary_of(job, chosen, training)
  local choices, layout = chosen.digest.choices, chosen.layout
  choices.precision = job.device.precision
  local steps = (not job.data_is_assumed or job.recipe.settings.train.steps) and training.steps
  local reference_s = reference_seconds(job, chosen, training.steps)
  local saved_share = chosen.stages[1].levels.shape.saved_share
  local worked_tokens = rollouts.workload(job).train.tokens
  local whole_s = chosen.start_s + reference_s + training.steps * chosen.step_s
  return {
    fits = chosen.fits,
    parameters = {
      total = job.model.parameters, trainable = job.trainable_parameters,
      teacher = job.model.teacher and job.model.teacher.parameters,
    },
    undropped_experts = fused.skips_dropout(job.adapters) or nil,
    weights = job.recipe.settings.model.weights,
    data = {
      assumed = job.data_is_assumed, examples = job.data.train.examples, tokens = job.data.train.tokens,
      trained_tokens = job.data.train.targets, eval_examples = job.data.eval.examples,
      tokens_with_answers = training.sampling and worked_tokens,
      saved_tokens = saved_share and math.floor(saved_share * worked_tokens + 0.5),
      unshared_because = prefixes.of(job).obstacle,
    },
    steps = steps or json.null,
    predicted_tokens_per_s = math.floor(chosen.step_tokens / chosen.step_s + 0.5),
    predicted_seconds = steps and math.ceil(whole_s) or json.null,
    predicted_start_seconds = math.ceil(chosen.start_s),
    predicted_reference_seconds = steps and reference_s > 0 and math.ceil(reference_s) or nil,
    layout = with(layouts.axes(layout), { per_node = layout.per_node }),
    runners_up = runners_up_of(chosen),
    choices = choices,
    costs = chosen.digest.costs,
    least = chosen.least,
    snapshot_bytes = layout.ranks > 1 and chosen.derived[1].snapshot_bytes or nil,
    advice = chosen.advice,
    devices = devices_of(job, chosen),
    fingerprints = fingerprints.of(job, choices_of(chosen)),
  }
end

---@param job Job
---@param chosen Arrangement
---@param plan_folder string
---@return table
function manifests.build(job, chosen, plan_folder)
  local write_path = path_writer(job.recipe, plan_folder)
  local recipe, training = portable(job.recipe.settings, write_path), training_of(job)
  local adapter_files, stack = folders.written(job, recipe.model.id or folders.public(recipe.model.folder))
  local summary = summary_of(job, chosen, training)
  training.share_prefixes = prefixes.of(job).on or nil
  return {
    recipe = recipe,
    origin = {
      folder = files.relative(files.folder(job.recipe.file), plan_folder),
      default_output = not job.recipe.given "output",
    },
    model = model_entry(job.model, recipe.model),
    teacher = job.model.teacher and model_entry(job.model.teacher, recipe.loss.teacher),
    tokens = { hash = job.data.hash },
    adapters = job.adapters,
    saved_adapters = folders.saved(job, write_path),
    adapter_files = adapter_files,
    stack = stack,
    training = training,
    rollout = rollouts.describe(job),
    device = job.device,
    layout = layout_of(chosen),
    output = recipe.output,
    fingerprints = summary.fingerprints,
    equivalents = fingerprints.equivalents(job),
    any_length = fingerprints.any_length(job),
    learning = definition.of(job.recipe, job.model),
    scales = json.object(definition.scales(job.adapters)),
    summary = summary,
  }
end

return manifests
