-- Guesses which of a row's columns are the standard ones, for an error's advice and for `qlc init`.
local json = require "native.json"

local columns = {}

---@class ColumnGuess
---@field names table<string, string> the row's name for each of ours
---@field unused string[] the other columns that may matter

-- Patterns for the start of a word in a name, the best first.
local WORDS = {
  prompt = { "prompt", "question", "instruction", "query", "context", "input", "user$", "human$" },
  completion = { "completion", "output", "chosen", "response", "answer", "assistant$" },
  rejected = { "reject", "non_prefer", "disprefer", "lose", "bad", "negative" },
  chosen = { "chosen", "accept", "prefer", "win", "good", "positive" },
}
local ORDER = { "input_ids", "messages", "text", "prompt", "completion", "chosen", "rejected" }

-- Whole names, since a row is refused for them: `question_type` is only a label.
local PROMPT_NAMES = {
  question = true, query = true, input = true, context = true, messages = true, conversation = true,
}

local HEADINGS = { text = true, prompt = true, completion = true, instruction = true, chosen = true }

---A title that has as many cells as the header is read as the header, and the header as a row.
---@param row table
---@return boolean
function columns.is_header(row)
  local has_heading = false
  for _, value in pairs(row) do
    if type(value) ~= "string" or not value:find "^[%a_][%w_]*$" then
      return false
    end
    has_heading = has_heading or HEADINGS[value:lower()] ~= nil
  end
  return has_heading
end

---@param text string
---@return string lua a literal on one line
function columns.quoted(text)
  return (("%q"):format(text):gsub("\n", "n"))
end

---Takes out the name that holds the best of the words. A `system_prompt` is not the question.
---@param names string[]
---@param ours string
---@return string?
local function take_named(names, ours)
  for _, word in ipairs(WORDS[ours]) do
    for position, name in ipairs(names) do
      if ("_" .. name:lower()):find("%f[%a]" .. word) and not name:lower():find "^system" then
        return table.remove(names, position)
      end
    end
  end
end

---@param value any
---@return boolean
local function is_conversation(value)
  local first = type(value) == "table" and value[1]
  return type(first) == "table" and (first.role or first.from) ~= nil
end

---@param row table
---@param with_conversations boolean
---@return string[] names of the columns that may hold what is said
local function text_columns(row, with_conversations)
  local names = {}
  for _, name in ipairs(json.keys(row)) do
    local is_text = type(row[name]) == "string" or with_conversations and is_conversation(row[name])
    names[#names + 1] = is_text and name ~= "tools" and not ("_" .. name:lower()):find "_id$" and name or nil
  end
  return names
end

---@param row table
---@return ColumnGuess?
function columns.guess_pair(row)
  local names = text_columns(row, true)
  local rejected = take_named(names, "rejected")
  local chosen = rejected and take_named(names, "chosen")
  local found = { prompt = take_named(names, "prompt"), chosen = chosen, rejected = rejected }
  return chosen and { names = found, unused = names } or nil
end

---@param answer any
---@param prompt string|table text or a conversation
---@return boolean
local function holds_prompt(answer, prompt)
  if type(answer) ~= "string" then
    return is_conversation(answer) and #answer > 1
  end
  local text = type(prompt) == "table" and (prompt[1].content or prompt[1].value) or prompt
  return type(text) == "string" and answer:find(text, 1, true) ~= nil
end

---For a pair without `prompt`: the column that has the question, if the answers do not hold it themselves.
---@param row table
---@return ColumnGuess?
function columns.guess_prompt(row)
  local prompt, unused = nil, {}
  for _, name in ipairs(text_columns(row, true)) do
    local folded = name:lower()
    if not prompt and PROMPT_NAMES[folded] and not holds_prompt(row.chosen, row[name]) then
      prompt = name
    elseif name == folded and name ~= "chosen" and name ~= "rejected" and name ~= (prompt or ""):lower() then
      unused[#unused + 1] = name
    end
  end
  return prompt and { names = { prompt = prompt }, unused = unused }
end

---@param row table
---@return ColumnGuess?
function columns.guess(row)
  if columns.is_header(row) then
    return nil
  end
  local names, ids = text_columns(row, false), nil
  for _, name in ipairs(json.keys(row)) do
    if is_conversation(row[name]) then
      return { names = { messages = name }, unused = {} }
    end
    ids = ids or type(row[name]) == "table" and math.type(row[name][1]) == "integer" and name
  end
  if #names > 1 then
    local prompt, completion = take_named(names, "prompt"), take_named(names, "completion")
    prompt, completion = prompt or table.remove(names, 1), completion or table.remove(names)
    return { names = { prompt = prompt, completion = completion }, unused = names }
  elseif names[1] then
    local answer = take_named(json.keys(row), "completion") -- one that is a number or a list, say
    local unused = { answer ~= names[1] and answer or nil }
    return not row.prompt and not row.completion and { names = { text = names[1] }, unused = unused } or nil
  end
  return ids and { names = { input_ids = ids }, unused = {} } or nil
end

---@param guess ColumnGuess
---@return string setting to paste into dataset { ... }
function columns.line(guess)
  local parts = {}
  for _, ours in ipairs(ORDER) do
    parts[#parts + 1] = guess.names[ours] and ours .. " = " .. columns.quoted(guess.names[ours])
  end
  local unused = table.concat(guess.unused, ", "):gsub("[%c%]]", "?")
  local remark = unused ~= "" and (" --[[ leaves out %s ]]"):format(unused) or ""
  return ("columns = { %s }%s"):format(table.concat(parts, ", "), remark)
end

return columns
