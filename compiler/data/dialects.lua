-- Rows as people and other tools write them, brought to the standard columns that the encoder reads.
local columns = require "data.columns"
local json = require "native.json"
local messages = require "data.messages"
local problem = require "host.problem"
local rows = require "data.rows"
local with = require "host.with"

local dialects = {}

local NONE = {}

---@class RowReading how all the rows of a job are read
---@field wants_pair boolean
---@field has_label? boolean that column is the loss's, and so no answer
---@field takes_answers? boolean a prompt with one answer serves as well as a pair
---@field wants_prompt? boolean and no answer
---@field has_template fun(): boolean
---@field has_system? boolean some row has that column, so every prompt goes through the template

---@param value any
---@return string? speaker of the first message, in lower case
local function first_speaker(value)
  return columns.speaker_of(type(value) == "table" and value[1])
end

---A conversation with its own system message leaves the column unread, which is refused if the two differ.
---@param turns any a list of messages, unless the row is broken
---@param cells Cells
---@return any turns
local function with_system(turns, cells)
  local speaker = cells:has "system" and first_speaker(turns)
  local system = speaker and speaker ~= "system" and speaker ~= "developer" and cells:read "system"
  if not system or system == "" then
    return turns
  end
  return table.move(turns, 1, #turns, 2, { messages.new("system", system) })
end

---@param row table a standard one that will go through the template
---@param cells Cells
---@return table row
local function with_extras(row, cells)
  row.tools, row.functions = cells:read "tools", cells:read "functions"
  row.chat_template_kwargs = cells:read "chat_template_kwargs"
  return row
end

---@param cells Cells
---@param reading RowReading
---@param prompt any
---@return any prompt as messages, if rows have a system message
local function asked(cells, reading, prompt)
  local is_chat = type(prompt) == "string" and (reading.has_system or cells:has "system")
  return is_chat and { messages.new("user", prompt) } or prompt
end

---@param cells Cells
---@return table[] turns those before the last question
local function alpaca_history(cells)
  local turns, history = {}, cells:read "history" or {}
  for _, exchange in ipairs(json.is_array(history) and history or { history }) do
    if type(exchange) ~= "table" or type(exchange[1]) ~= "string" or type(exchange[2]) ~= "string" then
      rows.refuse("history", "a list of [question, answer]", history)
    end
    turns[#turns + 1] = messages.new("user", exchange[1])
    turns[#turns + 1] = messages.new("assistant", exchange[2])
  end
  return turns
end

local HEADINGS = { user = "### Instruction:\n", assistant = "### Response:\n" }

---@param cells Cells
---@param reading RowReading
---@return table[]|string prompt text, for a model without a chat template
local function alpaca_prompt(cells, reading)
  local turns, instruction = alpaca_history(cells), cells:read_text "instruction"
  local input = cells:read_text "input" or cells:read_text "context"
  if reading.has_template() then
    local question = instruction and input and instruction .. "\n" .. input or instruction or input
    turns[#turns + 1] = messages.new("user", question or "")
    return turns
  end
  local system, more = cells:read_text "system", input and "\n\n### Input:\n" .. input or ""
  turns[#turns + 1] = messages.new("user", (instruction or "") .. more)
  local sections = { system and system .. "\n\n" }
  for _, turn in ipairs(turns) do
    sections[#sections + 1] = HEADINGS[turn.role] .. turn.content .. "\n\n"
  end
  return table.concat(sections) .. HEADINGS.assistant
end

---@param cells Cells
---@param prompt any
---@param completion any
---@return table row
local function completed(cells, prompt, completion)
  local is_plain = type(prompt) == "string" and type(completion) == "string"
  local row = { prompt = with_system(prompt, cells), completion = completion }
  return is_plain and row or with_extras(row, cells)
end

---@class RowShape
---@field [integer] string the columns that it needs
---@field read fun(cells: Cells, reading: RowReading, shape: RowShape): table

---@param cells Cells
---@param needed string[]
---@return boolean is_blank as a sheet's unfilled row is, which would teach the model only to stop
local function is_blank(cells, needed)
  return cells:peek(needed[1]) == "" and cells:peek(needed[2]) == "" and not cells:read_text "input"
end

local function read_ids(cells)
  local row = {}
  for _, column in ipairs { "input_ids", "labels", "attention_mask", "assistant_masks", "completion_mask" } do
    row[column] = cells:read(column)
  end
  return row
end

local function read_conversation(cells, _, shape)
  local turns = cells:read(shape[1])
  return with_extras({ messages = with_system(turns == nil and {} or turns, cells) }, cells)
end

local function read_completion(cells, reading, shape)
  local prompt, completion = cells:read_spoken "prompt", cells:read "completion"
  if type(prompt) == "table" and type(cells:peek "prompt") == "string" then
    completion = cells:read_spoken "completion"
  end
  prompt = asked(cells, reading, prompt)
  return is_blank(cells, shape) and { text = "" } or completed(cells, prompt, completion)
end

local function read_alpaca(cells, reading, shape)
  local prompt, completion = alpaca_prompt(cells, reading), cells:read_text(shape[2]) or ""
  return is_blank(cells, shape) and { text = "" } or completed(cells, prompt, completion)
end

---@type RowShape
local TEXT = {
  "text",
  read = function(cells)
    return { text = cells:read "text" }
  end,
}

---@type RowShape[] the richest first
local EXAMPLES = {
  { "input_ids", read = read_ids },
  { "messages", read = read_conversation },
  { "conversations", read = read_conversation },
  { "prompt", "completion", read = read_completion },
  { "instruction", "output", read = read_alpaca },
  { "instruction", "response", read = read_alpaca },
  TEXT,
}

local function read_pair_ids(cells)
  return {
    prompt_ids = cells:read "prompt_ids",
    chosen_ids = cells:read "chosen_ids", rejected_ids = cells:read "rejected_ids",
  }
end

local function read_openai_pair(cells)
  local input = cells:read "input"
  if not rows.is_object(input) then
    rows.refuse("input", "an object with messages", input)
  end
  return {
    prompt = with_system(input.messages, cells), tools = input.tools,
    chosen = cells:read "preferred_output", rejected = cells:read "non_preferred_output",
  }
end

---@param cells Cells
---@param reading RowReading
---@param are_whole boolean the answers are conversations, which a prompt in text can only repeat
---@return any prompt
local function pair_prompt(cells, reading, are_whole)
  if cells:peek "prompt" ~= nil then
    local prompt = cells:read_spoken "prompt"
    if are_whole and type(prompt) == "string" then
      cells.is_read[cells.names.prompt] = nil
      return nil
    end
    return asked(cells, reading, prompt)
  elseif cells:peek "conversations" then
    return cells:read "conversations"
  elseif cells:peek "instruction" then
    return alpaca_prompt(cells, reading)
  end
  for _, column in ipairs(are_whole and {} or { "prompt", "conversations", "instruction" }) do
    if cells:has(column) then
      cells:refuse_nulls { column }
    end
  end
end

local function read_pair(cells, reading)
  local chosen, rejected = cells:read_spoken("chosen", "rejected")
  local are_whole = (first_speaker(chosen) or "assistant") ~= "assistant" and chosen[2] ~= nil
    and json.encode(chosen[1]) == json.encode(type(rejected) == "table" and rejected[1])
  local prompt = pair_prompt(cells, reading, are_whole)
  local guess = not (prompt or cells.settings.format) and columns.guess_prompt(cells.row, chosen)
  if guess then
    rows.refuse_columns(cells.row, cells.settings, "these answers need their question as prompt", guess)
  elseif are_whole and (not first_speaker(prompt) or json.encode(prompt[1]) == json.encode(chosen[1])) then
    chosen, rejected = with_system(chosen, cells), with_system(rejected, cells)
  end
  local row = { prompt = with_system(prompt, cells), chosen = chosen, rejected = rejected }
  local is_plain = type(prompt or "") == "string" and type(chosen) == "string" and type(rejected) == "string"
  return is_plain and row or with_extras(row, cells)
end

---@type RowShape[]
local PAIRS = {
  { "chosen_ids", "rejected_ids", read = read_pair_ids },
  { "chosen", "rejected", read = read_pair },
  { "input", "preferred_output", "non_preferred_output", read = read_openai_pair },
}

local function read_answer_ids(cells)
  return { prompt_ids = cells:read "prompt_ids", completion_ids = cells:read "completion_ids" }
end

---@type RowShape[] a pair, or else an example that has an answer
local ANSWERS = table.move(PAIRS, 1, #PAIRS, 1, {})
ANSWERS[#ANSWERS + 1] = { "prompt_ids", "completion_ids", read = read_answer_ids }
table.move(EXAMPLES, 2, #EXAMPLES - 1, #ANSWERS + 1, ANSWERS)

local function read_prompt_ids(cells, _, shape)
  local column = shape[1]
  return { input_ids = cells:read(column), ids_column = column, attention_mask = cells:read "attention_mask" }
end

local function read_prompt(cells, reading, shape)
  local prompt = shape[1] == "prompt" and asked(cells, reading, cells:read_spoken "prompt")
    or alpaca_prompt(cells, reading)
  return with_extras({ prompt = with_system(prompt, cells) }, cells)
end

---@type RowShape[]
local PROMPTS = {
  { "prompt_ids", read = read_prompt_ids },
  { "prompt", read = read_prompt },
  { "messages", read = read_conversation },
  { "conversations", read = read_conversation },
  { "instruction", read = read_prompt },
  { "input_ids", read = read_prompt_ids },
}

local last = {}

---@param cells Cells
---@param shapes RowShape[]
---@return RowShape[] shapes those whose columns the row has
local function shapes_with_columns(cells, shapes)
  if last.names ~= cells.names or last.shapes ~= shapes then
    last = { names = cells.names, shapes = shapes }
    for _, shape in ipairs(shapes) do
      local present = true
      for _, column in ipairs(shape) do
        present = present and cells:has(column)
      end
      last[#last + 1] = present and shape or nil
    end
  end
  return last
end

---The shape that `columns` names, or else the richest. A table that joins several data sets has nulls for the
---whole of a shape, so such a shape gives way to the next, but never to `text`, which may be a mere note.
---@param cells Cells
---@param shapes RowShape[]
---@return RowShape?
local function choose_shape(cells, shapes)
  local named, filled, vacant = not cells.settings.format and cells.settings.columns or NONE, nil, nil
  for _, shape in ipairs(shapes_with_columns(cells, shapes)) do
    local present = not (shape[1] == "conversations" and cells:peek "chosen") -- that is a pair's prompt
    local is_named, has_value = false, false
    for _, column in ipairs(present and shape or NONE) do
      is_named, has_value = is_named or named[column] ~= nil, has_value or cells:peek(column) ~= nil
    end
    if present and is_named then
      return shape
    end
    filled = filled or present and has_value and not (shape == TEXT and vacant) and shape or nil
    vacant = vacant or present and shape or nil
  end
  return filled or vacant
end

---@param cells Cells
---@param wants_pair boolean
---@return RowShape?
function dialects.find_shape(cells, wants_pair)
  return choose_shape(cells, wants_pair and PAIRS or EXAMPLES)
end

---@param cells Cells
---@param reading RowReading
---@return any never
local function refuse_shapeless(cells, reading)
  local row, settings = cells.row, cells.settings
  local guess = columns.guess(reading.has_label and with(row, { [cells.names.label or ""] = false }) or row)
  if reading.wants_prompt then
    local question = (guess or columns.guess(with(row, { completion = "?" })) or { names = {} }).names.prompt
    local asking = question and { names = { prompt = question }, unused = {} }
    rows.refuse_columns(row, settings, "this loss needs rows with a prompt", asking)
  elseif reading.takes_answers then
    local need = "this loss needs rows with prompt, completion and label, or with chosen and rejected"
    rows.refuse_columns(row, settings, need, guess and guess.names.completion and guess or nil)
  elseif reading.wants_pair then
    local need = "this loss needs rows with chosen and rejected"
    rows.refuse_columns(row, settings, need, columns.guess_pair(row))
  elseif dialects.find_shape(cells, true) then
    local format = "this row is a preference pair, with the columns %s; set loss = dpo {} or loss = orpo {}"
    problem.raise(nil, format, rows.column_list(row))
  end
  local need = "a row needs text, messages, prompt with completion, or input_ids"
  return rows.refuse_columns(row, settings, need, guess)
end

---@param cells Cells they are marked as they are read
---@param reading RowReading
---@return table row with the standard columns of one shape, and no others
---@return RowShape
function dialects.standardize(cells, reading)
  local shapes = reading.wants_prompt and PROMPTS or reading.takes_answers and ANSWERS
    or reading.wants_pair and PAIRS or EXAMPLES
  local shape = choose_shape(cells, shapes) or refuse_shapeless(cells, reading)
  cells:refuse_nulls(shape)
  return shape.read(cells, reading, shape), shape
end

return dialects
