-- One standard row to one example, as a pure function of the row, the recipe and the model's files.
local added_tokens = require "text.added_tokens"
local chats = require "text.chat"
local IGNORED = require("native.tokens").IGNORED
local json = require "native.json"
local losses = require "losses"
local messages = require "data.messages"
local preference_pairs = require "data.pairs"
local problem = require "host.problem"
local prompts = require "data.prompts"
local rows = require "data.rows"
local scored = require "data.scored"
local summaries = require "data.summary"
local vocabularies = require "text.vocabulary"

local encoder = {}

---@class Example
---@field ids integer[]
---@field labels integer[] unshifted, and -100 where not trained
---@field segments? integer[] a pair's: the lengths of its prompt and of its answers, which follow in `ids`
---@field fields? table<string, number[]> those that its loss declares
---@field note? string kept with it in the token file
---@field truncated? boolean
---@field empty_answer? boolean it trains the model to say nothing

---@alias Encode fun(row: table): Example?, string? the example, or nil and why the row is dropped

---@class Encoding what the shapes share; rows of ids never open the tokenizer, nor plain text the template
---@field vocabulary fun(): Vocabulary
---@field chat fun(): Chat
---@field vocabulary_size integer
---@field train_all boolean
---@field train_last boolean only the last answer
---@field is_scored boolean the loss has a score head
---@field pad fun(): integer?

---@generic T
---@param open fun(): T
---@return fun(): T
local function once(open)
  local value
  return function()
    if value == nil then
      value = open()
    end
    return value
  end
end

---@param row table
---@param column string
---@return string name that the user's row has for it
local function name_of(row, column)
  return column == "input_ids" and row.ids_column or column
end

---@param row table
---@param column string
---@param length? integer that of input_ids
---@return any[]?
local function list_column(row, column, length)
  local list = row[column]
  if list ~= nil and not json.is_array(list) then
    rows.refuse(name_of(row, column), "a list of integers", list)
  elseif list and length and #list ~= length then
    local format = "%s and %s differ in length: %d and %d"
    problem.raise(nil, format, column, name_of(row, "input_ids"), #list, length)
  end
  return list
end

---@param value any
---@param bound integer
---@return integer? value nil unless it is a whole number from 0 to bound - 1
local function below(value, bound)
  local integer = math.type(value) and math.tointeger(value)
  return integer and integer >= 0 and integer < bound and integer or nil
end

---@param row table
---@param column string
---@return (0|1)[] mask empty if the row has none
local function mask_column(row, column)
  local mask = list_column(row, column, #row.input_ids) or {}
  for position, value in ipairs(mask) do
    if not below(value, 2) then
      rows.refuse(("item %d of %s"):format(position, column), "0 or 1", value)
    end
  end
  return mask
end

---@param row table
---@return table<integer, true> positions that TRL's masks leave untrained
local function masked_positions(row)
  local masked = {}
  for _, column in ipairs { "assistant_masks", "completion_mask" } do
    for position, value in ipairs(mask_column(row, column)) do
      masked[position] = masked[position] or value == 0 or nil
    end
  end
  return masked
end

---@param labels integer[] they are changed
local function keep_last_stretch(labels)
  local has_passed = false
  for position = #labels - 1, 1, -1 do
    has_passed = has_passed or labels[position] == IGNORED and labels[position + 1] ~= IGNORED
    labels[position] = has_passed and IGNORED or labels[position]
  end
end

---@type table<string, fun(row: table, encoding: Encoding): Example>
local BY_SHAPE = {}

function BY_SHAPE.input_ids(row, encoding)
  local ids, size = assert(list_column(row, "input_ids")), encoding.vocabulary_size
  local labels = list_column(row, "labels", #ids) or ids
  local masked = (row.labels or encoding.train_all) and {} or masked_positions(row)
  local example, attended = { ids = {}, labels = {} }, mask_column(row, "attention_mask")
  local function token(column, list, position, alternative)
    return below(list[position], size)
      or rows.refuse(
        ("item %d of %s"):format(position, name_of(row, column)),
        ("%san id in the model's vocabulary, 0 to %d"):format(alternative, size - 1),
        list[position]
      )
  end
  for position = 1, #ids do
    if attended[position] ~= 0 then
      local kept = #example.ids + 1
      example.ids[kept] = token("input_ids", ids, position, "")
      example.labels[kept] = (masked[position] or labels[position] == IGNORED) and IGNORED
        or token("labels", labels, position, "-100 or ")
    end
  end
  if encoding.train_last then
    keep_last_stretch(example.labels)
  end
  return example
end

---@param text any
---@return boolean
local function is_blank(text)
  return type(text) == "string" and not text:find "%S"
end

---A sheet's unfilled row would teach the model only to stop at once.
---@param text string
---@param prompt_bytes integer
---@param encoding Encoding
---@return Example
local function encode_plain(text, prompt_bytes, encoding)
  return text == "" and { ids = {}, labels = {} }
    or encoding.is_scored and encoding.vocabulary():encode(text, nil, true)
    or encoding.vocabulary():encode_plain(text, prompt_bytes)
end

function BY_SHAPE.text(row, encoding)
  if type(row.text) ~= "string" then
    rows.refuse("text", "a string", row.text)
  end
  return encode_plain(row.text, 0, encoding)
end

---@param row table
---@param turns table[]
---@param first_trained integer assistant turns before this message belong to the prompt
---@param encoding Encoding
---@return Example
local function encode_conversation(row, turns, first_trained, encoding)
  local chat, is_empty = encoding.chat(), false
  for position = encoding.train_last and first_trained or #turns + 1, #turns do
    first_trained = turns[position].role == "assistant" and position or first_trained
  end
  for position = first_trained, #turns do
    local turn = turns[position]
    is_empty = is_empty or turn.role == "assistant" and is_blank(turn.content) and turn.weight ~= 0
      and not (turn.tool_calls or {})[1]
  end
  local example = chat:encode(turns, messages.extras(row), not encoding.train_all and first_trained or nil)
  example.empty_answer = is_empty
  return example
end

function BY_SHAPE.messages(row, encoding)
  return encode_conversation(row, messages.read(row.messages, "messages"), 1, encoding)
end

function BY_SHAPE.completion(row, encoding)
  if type(row.prompt) == "string" and type(row.completion) == "string" then
    local prompt_bytes = encoding.train_all and 0 or #row.prompt
    local example = encode_plain(row.prompt .. row.completion, prompt_bytes, encoding)
    example.empty_answer = is_blank(row.completion)
    return example
  end
  local turns = messages.read(row.prompt, "prompt", "user")
  local completion, first_trained = messages.read(row.completion, "completion", "assistant"), #turns + 1
  table.move(completion, 1, #completion, first_trained, turns)
  return encode_conversation(row, turns, first_trained, encoding)
end

---@param recipe table
---@param source Source
---@param config table config.json
---@return Encode
---@return fun(): boolean has_template
function encoder.new(recipe, source, config)
  local template = recipe.settings.model.chat_template
  local encoding = { vocabulary_size = config.vocab_size, train_last = recipe.settings.loss.on == "last" }
  encoding.is_scored = losses.find(recipe.settings.loss).labels ~= nil
  encoding.train_all = encoding.is_scored or recipe.settings.loss.on == "all"
  encoding.pad = once(function()
    return scored.pad_id(source, config, encoding.vocabulary)
  end)
  encoding.vocabulary = once(function()
    return vocabularies.open(source, config, template)
  end)
  if added_tokens.wanted_by(template) and source:file "tokenizer.json" then
    encoding.vocabulary_size = encoding.vocabulary().size
  end
  encoding.chat = once(function()
    return chats.open(recipe, source, encoding.vocabulary())
  end)
  local as_pair = preference_pairs.wanted_by(recipe.settings.loss)
  local has_template = once(function()
    return chats.find(recipe, source, encoding.vocabulary()) ~= nil
  end)
  return function(row)
    if prompts.wanted_by(recipe.settings.loss) then
      local ids = row.input_ids and BY_SHAPE.input_ids(row, encoding).ids
      return prompts.encode(row, ids, encoding, recipe.settings.loss)
    elseif as_pair then
      local example, reason = preference_pairs.encode(row, encoding, recipe.settings)
      if example then -- an empty answer may well be the worse one
        local answer = row.chosen or row.completion or row.messages
        local last = type(answer) == "table" and answer[#answer]
        local said = type(last) == "table" and not json.is_array(last.tool_calls) and last.content
        example.empty_answer = is_blank(said or answer)
      end
      return example, reason
    end
    local example = BY_SHAPE[rows.shape(row)](row, encoding)
    if encoding.is_scored then
      return scored.example(example.ids, encoding.pad(), recipe.settings.data)
    elseif not summaries.has_target(example.labels) then
      return nil, "untrained"
    end
    return example
  end, has_template
end

return encoder
