-- What becomes of a long example. Nothing is cut unless the recipe says so, or the row is a text file.
local problem = require "host.problem"
local stdlib = require "stdlib"
local tokens = require "native.tokens"
local with = require "host.with"

local lengths = { ASSUMED = 1024 }

local DOCUMENT_TOKENS = 2048
local MAX_TOKENS = stdlib.constructors.dataset.fields.max_length.max --[[@as integer]]
local TOKEN_BYTES = 4

---@class LengthRule
---@field max_length integer
---@field overlong? "truncate"|"split"|"drop"|"error" absent if max_length is the model's and nothing was said
---@field answer_tokens? integer that must still fit behind a prompt

---@param value any
---@return table
local function as_table(value)
  return type(value) == "table" and value or {}
end

---YaRN is turned on by adding its factor to a config, whose other length often stays as it was.
---@param config table config.json
---@return integer positions
local function context_of(config)
  local text = config.max_position_embeddings and config or as_table(config.text_config or config)
  local positions = tonumber(text.max_position_embeddings or text.n_positions) or MAX_TOKENS
  local rope = as_table(text.rope_parameters or text.rope_scaling)
  if (rope.rope_type or rope.type) == "yarn" then
    local original = tonumber(rope.original_max_position_embeddings) or positions
    positions = math.max(positions, original * (tonumber(rope.factor) or 1))
  end
  return positions >= 2 and positions < MAX_TOKENS and math.floor(positions) or MAX_TOKENS
end

---@param settings table the recipe's data
---@param config table config.json
---@param is_document? boolean the row is a whole text file
---@return LengthRule
function lengths.rule(settings, config, is_document)
  local given, context = settings.max_length, context_of(config)
  if is_document then
    local max_length = given or math.min(DOCUMENT_TOKENS, context)
    return { max_length = max_length, overlong = settings.overlong or "split" }
  end
  return { max_length = given or context, overlong = settings.overlong or given and "truncate" }
end

---@param settings table the recipe's data
---@return integer tokens at which examples are taken while the data is not here
function lengths.assumed(settings)
  local longest = 0
  for _, source in ipairs(settings.sources or { settings }) do
    longest = math.max(longest, source.max_length or lengths.ASSUMED)
  end
  return longest
end

---@param example ExampleSize
---@return integer tokens as max_length counts them: a pair's prompt with its longer answer
function lengths.of(example)
  local segments = example.segments
  return segments and segments[1] + math.max(segments[2], segments[3]) or example.length
end

---@param example PackedExample
---@param first integer
---@param count integer
---@return PackedExample
local function piece(example, first, count)
  local from, to = (first - 1) * TOKEN_BYTES + 1, (first - 1 + count) * TOKEN_BYTES
  local labels = example.labels:sub(from, to)
  return with(example, {
    ids = example.ids:sub(from, to), labels = labels,
    length = #labels // TOKEN_BYTES, targets = tokens.count_targets(labels),
  })
end

---@param example PackedExample
---@return boolean is_text it has no prompt that a later piece would lack
function lengths.is_text(example)
  return not example.segments and example.targets == example.length - 1
end

---@type table<string, fun(example: PackedExample, max_length: integer): PackedExample[], string?>
local BY_RULE = {}

function BY_RULE.truncate(example, max_length)
  local start = piece(example, 1, max_length)
  start.truncated = true
  return { start.targets > 0 and start or nil }, "long_prompt"
end

---A last piece of one token is left out, since nothing predicts a first token.
function BY_RULE.split(example, max_length)
  if not lengths.is_text(example) then
    local format = 'the row has %d tokens, past the limit of %d, and only plain text can be split: an answer '
      .. 'would lose its question, and a label its text. Raise max_length, or put this in dataset { ... }:\n'
      .. '  overlong = "truncate"'
    problem.raise(nil, format, lengths.of(example), max_length)
  end
  local pieces = {}
  for first = 1, example.length - 1, max_length do
    pieces[#pieces + 1] = with(piece(example, first, max_length), { is_piece = true })
  end
  return pieces
end

function BY_RULE.drop()
  return {}, "overlong"
end

function BY_RULE.error(example, max_length)
  local format = 'the row has %d tokens, but max_length is %d and overlong is "error"'
  return problem.raise(nil, format, lengths.of(example), max_length)
end

---@param example PackedExample
---@param context integer
---@return any never
local function refuse_beyond_context(example, context)
  local format = 'the row has %d tokens, but the model has only %d positions. Say in dataset { ... } '
    .. 'whether to %s"truncate" or "drop" such rows:\n  overlong = "%s"'
  local can_split = lengths.is_text(example)
  return problem.raise(nil, format, lengths.of(example), context, can_split and '"split", ' or "",
    can_split and "split" or "truncate")
end

---A pair is truncated where it is encoded, which knows its BOS.
---@param example PackedExample
---@param rule LengthRule
---@param place string of the row
---@return PackedExample[] examples
---@return string? reason why there is none
function lengths.fit(example, rule, place)
  if lengths.of(example) + (rule.answer_tokens or 0) <= rule.max_length then
    return { example }
  elseif rule.answer_tokens and rule.overlong ~= "drop" then
    local format = 'the prompt has %d tokens and its answer up to %d, but the model has only %d positions. '
      .. 'Lower max_new_tokens, or put this in dataset { ... }:\n  overlong = "drop"'
    problem.raise(place, format, example.length, rule.answer_tokens, rule.max_length)
  end
  return problem.at(place, BY_RULE[rule.overlong] or refuse_beyond_context, example, rule.max_length)
end

return lengths
