-- Guesses which of a row's columns are the standard ones, for an error's advice and for `qlc init`.
local json = require "native.json"

local columns = {}

---@class ColumnGuess
---@field names table<string, string> the row's name for each of ours
---@field unused string[] the other columns that may matter

-- Patterns for the start of a word in a name, the best first.
local WORDS = {
  prompt = { "prompt", "question", "instruction", "query", "problem", "context", "input", "user$", "human$" },
  completion = {
    "completion", "output", "chosen", "response", "answer", "assistant$", "solution", "summary", "target",
  },
  rejected = { "reject", "non_prefer", "disprefer", "lose", "bad", "negative" },
  chosen = { "chosen", "accept", "prefer", "win", "good", "positive" },
}
-- The last word in the name of a column that more often describes a row than holds what is said.
local LABELS = {
  category = true, lang = true, language = true, model = true, source = true, subject = true, title = true,
  topic = true, type = true, url = true,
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

---@param name string such as questionID
---@return string words such as _question_id
local function words_of(name)
  return "_" .. name:gsub("(%l)(%u)", "%1_%2"):lower()
end

---Takes out the shortest name that holds the best of the words. A `system_prompt` is not the question.
---@param names string[]
---@param ours string
---@return string?
local function take_named(names, ours)
  for _, word in ipairs(WORDS[ours]) do
    local best
    for position, name in ipairs(names) do
      local holds = words_of(name):find("%f[%a]" .. word) and not name:lower():find "^system"
      best = holds and (not best or #name < #names[best]) and position or best
    end
    if best then
      return table.remove(names, best)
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
---@return string[] names of the columns that may hold what is said
---@return string[] labels the other columns of text
local function text_columns(row)
  local names, labels = {}, {}
  for _, name in ipairs(json.keys(row)) do
    local last = words_of(name):match "%a*$"
    if (type(row[name]) == "string" or is_conversation(row[name])) and name ~= "tools" and last ~= "id" then
      table.insert(LABELS[last] and labels or names, name)
    end
  end
  return names, labels
end

---@param found table<string, string>
---@param names string[] those that are left
---@param labels string[]
---@return ColumnGuess
local function guess_of(found, names, labels)
  return { names = found, unused = table.move(labels, 1, #labels, #names + 1, names) }
end

---@param row table
---@return ColumnGuess?
function columns.guess_pair(row)
  local names, labels = text_columns(row)
  local rejected = take_named(names, "rejected")
  local chosen = rejected and take_named(names, "chosen")
  local found = { prompt = take_named(names, "prompt"), chosen = chosen, rejected = rejected }
  return chosen and guess_of(found, names, labels) or nil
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
  for _, name in ipairs((text_columns(row))) do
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
---@param names string[]
---@return string? name of a conversation that has its own answer, taken out of `names`
local function take_conversation(row, names)
  for position, name in ipairs(names) do
    local last = is_conversation(row[name]) and row[name][#row[name]]
    local speaker = type(last) == "table" and tostring(last.role or last.from):lower()
    local is_part = speaker == "user" or speaker == "human" or name:lower():find "history"
      or speaker and #row[name] == 1
    if last and (#names == 1 or not is_part) then
      return table.remove(names, position)
    end
  end
end

---@param row table
---@return string? name of an answer that is a number or an object, say
local function answer_of_another_type(row)
  local others = {}
  for _, name in ipairs(json.keys(row)) do
    local is_other = type(row[name]) ~= "string" and not is_conversation(row[name])
    others[#others + 1] = is_other and name or nil
  end
  return take_named(others, "completion")
end

---@param row table
---@return ColumnGuess?
local function guess_ids(row)
  for _, name in ipairs(json.keys(row)) do
    if type(row[name]) == "table" and math.type(row[name][1]) == "integer" then
      return { names = { input_ids = name }, unused = {} }
    end
  end
end

---@param row table
---@return ColumnGuess?
function columns.guess(row)
  if columns.is_header(row) then
    return nil
  end
  local names, labels = text_columns(row)
  local conversation = take_conversation(row, names)
  if conversation then
    return guess_of({ messages = conversation }, names, labels)
  elseif not names[1] then
    return guess_ids(row)
  end
  local prompt, completion = take_named(names, "prompt"), take_named(names, "completion")
  local other_answer = not completion and answer_of_another_type(row)
  prompt = prompt or table.remove(names, 1) or table.remove(labels, 1)
  completion = completion or not other_answer and table.remove(names) or nil
  if prompt and completion then
    return guess_of({ prompt = prompt, completion = completion }, names, labels)
  elseif row.prompt or row.completion then
    return nil
  end
  labels[#labels + 1] = other_answer and other_answer .. " (not text)" or nil
  return guess_of({ text = prompt or completion }, names, labels)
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
