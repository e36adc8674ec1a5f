-- Row shapes: applies a recipe's `columns` and `format`, and tells which shape the result has.
local json = require "native.json"
local problem = require "frontend.problem"

local rows = {}

-- In order of precedence, for a row that has the columns of several.
local SHAPES = {
  { name = "input_ids", "input_ids" },
  { name = "completion", "prompt", "completion" },
  { name = "messages", "messages" },
  { name = "text", "text" },
}

local PROMPT_WORDS = { "prompt", "question", "instruction", "query", "context", "input" }
local COMPLETION_WORDS = { "completion", "output", "chosen", "response", "answer" }

---@param value any
---@return boolean
function rows.is_object(value)
  return type(value) == "table" and not json.is_array(value)
end

---Refuses a value, naming it and what it should have been.
---@param name string
---@param expected string
---@param value any
function rows.refuse(name, expected, value)
  local found = value == nil and "nothing" or json.encode(value)
  local cut = utf8.offset(found, 61)
  found = cut and found:sub(1, cut - 1) .. "..." or found
  problem.raise(nil, "%s must be %s; found %s", name, expected, found)
end

---Tables exported to JSON write null for a column that a row lacks.
---@param object table
---@return table object
function rows.drop_nulls(object)
  for key, value in pairs(object) do
    if value == json.null then
      object[key] = nil
    end
  end
  return object
end

---@param row table
---@return string
local function column_list(row)
  local names = json.keys(row)
  return #names > 0 and table.concat(names, ", ") or "none"
end

---@param row table
---@param columns table<string, string> the row's name for each of ours
local function rename(row, columns)
  local values = {}
  for _, name in ipairs(json.keys(columns)) do
    values[name] = row[columns[name]]
    if values[name] == nil then
      local message = 'columns.%s names "%s", which this row lacks; its columns are %s'
      problem.raise(nil, message, name, columns[name], column_list(row))
    end
  end
  for name, value in pairs(values) do
    row[name] = value
  end
end

---@param row table as the reader gives it; it is changed
---@param settings table the recipe's data
---@return table? row nil if `format` skips it
function rows.adapt(row, settings)
  if settings.columns then
    rename(row, settings.columns)
  end
  rows.drop_nulls(row)
  if not settings.format then
    return row
  end
  local result = settings.format(row)
  if result ~= nil and not rows.is_object(result) then
    rows.refuse("the result of format", "a row such as { text = ... }, or nil", result)
  end
  return result
end

---@param names string[]
---@param words string[] in order of preference
---@return string? name the one that holds the best word
local function find_named(names, words)
  for _, word in ipairs(words) do
    for _, name in ipairs(names) do
      if name:lower():find(word, 1, true) then
        return name
      end
    end
  end
end

---A guess at the setting that would make the row usable.
---@param row table
---@return string?
local function columns_line(row)
  local texts = {}
  for _, name in ipairs(json.keys(row)) do
    local value = row[name]
    if type(value) == "table" and rows.is_object(value[1]) and value[1].role then
      return ("columns = { messages = %q }"):format(name)
    elseif type(value) == "string" and name ~= "tools" and not ("_" .. name:lower()):find "_id$" then
      texts[#texts + 1] = name
    end
  end
  local prompt = find_named(texts, PROMPT_WORDS) or texts[1]
  local completion = find_named(texts, COMPLETION_WORDS) or texts[#texts]
  if prompt ~= completion then
    local unused = {}
    for _, name in ipairs(texts) do
      unused[#unused + 1] = name ~= prompt and name ~= completion and name or nil
    end
    local remark = #unused > 0 and (" --[[ leaves out %s ]]"):format(table.concat(unused, ", ")) or ""
    return ("columns = { prompt = %q, completion = %q }%s"):format(prompt, completion, remark)
  end
  local lone_text = prompt and not row.prompt and not row.completion
  return lone_text and ("columns = { text = %q }"):format(prompt) or nil
end

---@param row table
---@param settings table
---@return any never
local function refuse_shape(row, settings)
  local line = not settings.format and columns_line(row)
  return problem.raise(
    nil,
    "a row needs text, messages, prompt with completion, or input_ids, but %s %s%s",
    settings.format and "format returned the columns" or "the columns with a value here are",
    column_list(row),
    line and ". Build such a row with a format function, or name the columns in dataset { ... }:\n  " .. line
      or ""
  )
end

---@param row table an adapted row
---@param settings table the recipe's data
---@return "input_ids"|"completion"|"messages"|"text"
function rows.shape(row, settings)
  local named = not settings.format and settings.columns or {}
  local first
  for _, shape in ipairs(SHAPES) do
    local present, asked_for = true, false
    for _, column in ipairs(shape) do
      present, asked_for = present and row[column] ~= nil, asked_for or named[column] ~= nil
    end
    if present and asked_for then
      return shape.name
    end
    first = first or present and shape.name
  end
  return first or refuse_shape(row, settings)
end

return rows
