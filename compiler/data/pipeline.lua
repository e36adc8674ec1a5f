-- A data set's examples, in file order: from the cache, or else read here and encoded on every core.
local batches = require "data.batches"
local cache = require "data.cache"
local cells_of = require("data.cells").of
local dialects = require "data.dialects"
local encoder = require "data.encoder"
local fields = require "data.fields"
local files = require "native.files"
local identity_of = require "recipe.identity"
local json = require "native.json"
local lengths = require "data.lengths"
local losses = require "losses"
local preference_pairs = require "data.pairs"
local problem = require "host.problem"
local prompts = require "data.prompts"
local sandbox = require "recipe.sandbox"
local selection = require "data.selection"
local tokens = require "native.tokens"
local unpaired = require "data.unpaired"
local with = require "host.with"
local workers = require "data.workers"

local pipeline = {}

local MODEL_FILES = {
  "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json",
  "chat_template.jinja",
}
local MAX_MODEL_FILE_BYTES = 256 << 20
local TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
local EMPTY_ANSWER = [=[
the answer is empty, so this row would teach the model to say nothing. Add one of these to dataset { ... }:
  empty_answers = "drop" --[[ skips such rows ]]
  empty_answers = "keep" --[[ trains them ]]]=]

---The encoder gets no more of the recipe than the cache's key covers. Only pairs and scored rows are cut
---before the cache.
---@param recipe Recipe
---@param config table config.json
---@return table recipe
local function narrowed(recipe, config)
  local settings = recipe.settings
  local is_cut = preference_pairs.wanted_by(settings.loss) or losses.find(settings.loss).labels
  local rule = is_cut and lengths.rule(settings.data, config) or {}
  return {
    where = recipe.where,
    settings = {
      data = with(settings.data, {
        files = false, eval = false, max_length = rule.max_length or false, overlong = rule.overlong or false,
        empty_answers = false, name = false, weight = false,
      }),
      loss = {
        kind = settings.loss.kind, on = settings.loss.on, labels = settings.loss.labels,
        chat_template_kwargs = settings.loss.chat_template_kwargs,
      },
      model = { chat_template = settings.model.chat_template },
    },
  }
end

---Likewise for the model. Its files are fetched now, so that no worker talks to the hub.
---@param source Source
---@return Source
---@return table<string, string|false> paths
local function pinned(source)
  local paths = {}
  for _, name in ipairs(MODEL_FILES) do
    paths[name] = source:file(name) or false
  end
  paths[TOOL_TEMPLATE] = paths["chat_template.jinja"] and source:file(TOOL_TEMPLATE) or false
  local function file(_, name)
    assert(paths[name] ~= nil, "a file that shapes tokens is missing from MODEL_FILES")
    return paths[name] or nil
  end
  local function required_file(_, name)
    return file(nil, name) or source:required_file(name)
  end
  return setmetatable({ file = file, required_file = required_file }, { __index = source }), paths
end

---@param settings table the recipe's data
---@return string? hash nil if `format` has none
local function format_identity(settings)
  if not settings.format then
    return ""
  end
  return identity_of(sandbox.unwrapped(settings.format))
end

---@param settings table the narrowed recipe's
---@param paths table<string, string|false> the model's files
---@param more table
---@return string
local function key_of(settings, paths, more)
  local template = settings.model.chat_template
  local hashes = { program = files.hash "/proc/self/exe" }
  for name, path in pairs(with(paths, { template = template and template.file })) do
    -- A larger one is refused if it is read at all, and hashing it would only put that off.
    hashes[name] = path and (files.status(path) or 0) <= MAX_MODEL_FILE_BYTES and files.hash(path)
  end
  return json.encode { settings, hashes, more }
end

---@param recipe table
---@param source Source
---@param config table config.json
---@param has_system? boolean some row has that column
---@return Encode encode of a row as the reader gives it
function pipeline.row_encoder(recipe, source, config, has_system)
  local encode, has_template = encoder.new(recipe, source, config)
  local wants_pair = preference_pairs.wanted_by(recipe.settings.loss)
  local reading = { wants_pair = wants_pair, has_template = has_template, has_system = has_system }
  reading.takes_answers = unpaired.wanted_by(recipe.settings.loss)
  reading.wants_prompt = prompts.wanted_by(recipe.settings.loss)
  local declared = fields.of(recipe.settings.loss)
  for _, field in ipairs(declared) do
    reading.has_label = reading.has_label or field.name == "label"
  end
  return function(row)
    local cells = cells_of(row, recipe.settings.data)
    if not cells then
      return nil, "skipped"
    end
    local standard = dialects.standardize(cells, reading)
    standard.cells = cells
    local values = fields.read(declared, cells, standard)
    local example, reason = encode(standard)
    if example then
      example.fields = values
      local is_undesirable = reading.takes_answers and assert(values).label[1] == 0
      example.empty_answer = example.empty_answer and not is_undesirable
    end
    return example, reason
  end
end

---@class Visitor
---@field begin fun(chosen: Chosen)
---@field row fun(position: integer, place: string, examples: PackedExample[], reason: string?)

---@param recipe Recipe
---@param source Source
---@param config table config.json
---@param located Inputs
---@param visitor Visitor
function pipeline.run(recipe, source, config, located, visitor)
  local shaping = narrowed(recipe, config)
  local identity = format_identity(recipe.settings.data)
  local model, model_paths = pinned(source)

  local function is_pure()
    return identity ~= nil and identity == format_identity(recipe.settings.data)
  end

  local function produce(emit)
    local chosen, positions = selection.choose(recipe, located, is_pure)
    emit(json.encode(chosen))
    local encode = pipeline.row_encoder(shaping, model, config, chosen.has_system)
    local function encode_row(row, origin)
      local example, reason = encode(row)
      if reason == "skipped" then
        problem.raise(nil, "format kept this row once and then skipped it. It runs twice for each row, and "
          .. "in several processes, so it cannot count or remember rows; do that to the file beforehand")
      end
      return batches.result(origin, example, reason)
    end
    local function work(batch)
      return tokens.compress(batches.map_rows(batch, located.files, encode_row))
    end
    local function position_of(number)
      return positions[number] or nil
    end
    workers.map(batches.of_rows(located.files, position_of), work, emit, is_pure)
  end

  local begun, row_rule = false, lengths.rule(recipe.settings.data, config)
  row_rule.answer_tokens = prompts.wanted_by(recipe.settings.loss) and not recipe.settings.data.max_length
    and recipe.settings.loss.max_new_tokens or nil
  local document_rule = lengths.rule(recipe.settings.data, config, true)
  local empty_answers = recipe.settings.data.empty_answers
  local function consume(chunk)
    if not begun then
      begun = true
      return visitor.begin(json.decode(chunk))
    end
    batches.each_result(tokens.expand(chunk), function(position, file, place, example, reason)
      local rule = place == "" and document_rule or row_rule -- a whole file has no line or row number
      place = located.files[file] .. place
      if not example then
        return visitor.row(position, place, {}, reason)
      end
      if example.empty_answer and not empty_answers then
        problem.raise(place, EMPTY_ANSWER)
      elseif example.empty_answer and empty_answers == "drop" then
        return visitor.row(position, place, {}, "empty")
      end
      visitor.row(position, place, lengths.fit(example, rule, place))
    end)
  end

  local key = identity and key_of(shaping.settings, model_paths, { identity, config, located.train_files })
  cache.stream(key, located.files, produce, consume)
end

return pipeline
