-- Examples for a loss that samples its own answers: a prompt with no target, and as its note, the row that
-- the rewards will see.
local IGNORED = require("native.tokens").IGNORED
local json = require "native.json"
local messages = require "data.messages"
local problem = require "host.problem"
local rows = require "data.rows"
local stdlib = require "stdlib"
local with = require "host.with"

local prompts = {}

---@param loss table the recipe's
---@return boolean
function prompts.wanted_by(loss)
  return stdlib.constructors[loss.kind].prompts or false
end

---@param row table a standard one
---@return table[] turns of a whole conversation, all but its last answer
local function turns_of(row)
  if row.prompt then
    return messages.read(row.prompt, "prompt", "user")
  end
  local turns = messages.read(row.messages, "messages")
  while turns[1] and turns[#turns].role == "assistant" do
    turns[#turns] = nil
  end
  return turns
end

---@param row table a standard one
---@param encoding Encoding
---@param variables? table the loss's chat_template_kwargs, which yield to the row's
---@return integer[] ids
---@return string|table[] prompt
local function encode_prompt(row, encoding, variables)
  if type(row.prompt) == "string" then
    local vocabulary = encoding.vocabulary()
    local bos = vocabulary.special.bos_token
    local has_bos = bos and row.prompt:sub(1, #bos) == bos
    return row.prompt == "" and {} or vocabulary:encode(row.prompt, nil, not has_bos).ids, row.prompt
  end
  local turns, extras = turns_of(row), messages.extras(row)
  for name, value in pairs(variables or {}) do
    extras.options = with(extras.options or {}, {})
    if extras.options[name] == nil then
      extras.options[name] = value
    end
  end
  return turns[1] and encoding.chat():prompt(turns, extras) or {}, turns
end

---@param row table as `format` left it; it is changed
---@param prompt? string|table[]
---@return string
local function note_of(row, prompt)
  for name, value in pairs(row) do
    row[name] = rows.is_null(value) and json.null or value
  end
  local note = json.encode { prompt = prompt, row = row }
  local _, mistake = json.decode(note)
  return mistake and problem.raise(nil, "rewards get the row as JSON, but it is none: %s", mistake) or note
end

---@param row table a standard one
---@param ids? integer[] if it has them
---@param encoding Encoding
---@param loss table the recipe's
---@return Example?
---@return string? reason why the row is dropped
function prompts.encode(row, ids, encoding, loss)
  local labels, prompt = {}, nil
  if not ids then
    ids, prompt = encode_prompt(row, encoding, loss.chat_template_kwargs)
  end
  for position = 1, #ids do
    labels[position] = IGNORED
  end
  if not ids[1] then
    return nil, "no_prompt"
  end
  return { ids = ids, labels = labels, note = note_of(row.cells.row, prompt) }
end

---@param columns table<string, true> is given those of the note's row
---@param note? string
function prompts.mark_columns(columns, note)
  for name in pairs(note and json.decode(note).row or {}) do
    columns[name] = true
  end
end

---@param columns table<string, true>
---@param place string
---@return string[]? names sorted, if there are any
function prompts.list_columns(columns, place)
  local names = json.keys(columns)
  if #names > rows.MAX_COLUMNS then
    problem.raise(place, "the rows have %d different columns, and the limit is %d", #names, rows.MAX_COLUMNS)
  end
  return names[1] and names or nil
end

return prompts
