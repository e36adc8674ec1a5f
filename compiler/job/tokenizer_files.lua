-- Hashes of the model's own tokenizer and chat template, as settings for a run's stamp. How their JSON is
-- spaced is left out, and so is what they say about padding, lengths and paths.
local files = require "native.files"
local json = require "native.json"
local problem = require "host.problem"
local system = require "native.system"
local with = require "host.with"

local tokenizer_files = {}

local MAX_FILE_BYTES = 256 << 20
local TOKENIZER, TEMPLATE = "model.tokenizer", "model.own_chat_template"
local JSON_FILES = {
  "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
}
local TEMPLATE_FILES = { "chat_template.jinja", "additional_chat_templates/tool_use.jinja" }
local LEFT_OUT = {
  padding = false, truncation = false, padding_side = false, truncation_side = false,
  model_max_length = false, name_or_path = false, special_tokens_map_file = false, tokenizer_file = false,
  chat_template = false,
}

---@param source Source
---@param name string
---@return string text empty if there is no such file
local function read(source, name)
  local path = source:file(name)
  return path and files.read(path, MAX_FILE_BYTES) or ""
end

---@param has_template any the recipe has one of its own
---@param source Source
---@return table<string, string>
local function hashes_of(has_template, source)
  local parts, templates, stored = {}, {}, nil
  for index, name in ipairs(JSON_FILES) do
    local text = read(source, name)
    local values = json.decode(text)
    if type(values) == "table" then
      text, stored = json.encode(with(values, LEFT_OUT)), stored or values.chat_template
    end
    parts[index] = system.hash(text)
  end
  for index, name in ipairs(TEMPLATE_FILES) do
    templates[index] = read(source, name)
  end
  templates[1] = templates[1] == "" and stored or templates[1]
  local template = not has_template and "#" .. system.hash(json.encode(templates))
  return { [TOKENIZER] = "#" .. system.hash(table.concat(parts)), [TEMPLATE] = template or nil }
end

---@param job Job
---@return table<string, string>
function tokenizer_files.record(job)
  local recipe, source = job.recipe, job.model.source
  local has_tokenizer = recipe.settings.data.kind ~= "synthetic" and source:file(JSON_FILES[1])
  return has_tokenizer and hashes_of(recipe.settings.model.chat_template, source) or {}
end

---@param recorded table<string, any> by `record`
---@param source Source
function tokenizer_files.require_same(recorded, source)
  local path = source:required_file(JSON_FILES[1])
  if recorded[TOKENIZER] and recorded[TOKENIZER] ~= hashes_of(true, source)[TOKENIZER] then
    problem.raise(path, "the tokenizer has changed since the plan was compiled; compile it again")
  end
end

---@param settings table<string, any> to compare with a stamp's
---@param recorded table<string, any> the stamp's
---@param recipe Recipe
---@param source? Source nil leaves its files uncompared
---@return table<string, any> settings with the hashes as they are now, if the run recorded them
function tokenizer_files.current(settings, recorded, recipe, source)
  local now = recorded[TOKENIZER] and source and source:file(JSON_FILES[1])
      and hashes_of(recipe.settings.model.chat_template, source)
    or recorded
  return with(settings, { [TOKENIZER] = now[TOKENIZER] or false, [TEMPLATE] = now[TEMPLATE] or false })
end

return tokenizer_files
