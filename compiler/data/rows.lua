-- Applies a recipe's `columns`, `format` and `ignore` to a row, and words what is wrong with one.
local columns = require "data.columns"
local json = require "native.json"
local problem = require "host.problem"
local with = require "host.with"

local rows = { MAX_COLUMNS = 4096 }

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

---Tables exported to JSON write null for a column that a row lacks, or NaN if they come from pandas.
---@param value any
---@return boolean
function rows.is_null(value)
  return value == json.null or value ~= value
end

---@param object table
---@return table object
function rows.drop_nulls(object)
  for key, value in pairs(object) do
    if rows.is_null(value) then
      object[key] = nil
    end
  end
  return object
end

---@param row table
---@return string
function rows.column_list(row)
  local names = json.keys(row)
  return #names > 0 and table.concat(names, ", ") or "none"
end

---@param row table
---@param name string
---@return string name as the row spells it, which may be in another letter case
local function spelling(row, name)
  for _, key in ipairs(row[name] == nil and json.keys(row) or {}) do
    if key:lower() == name:lower() then
      return key
    end
  end
  return name
end

---`format` sees a column under both of its names, and a number as a number.
---@param row table
---@param settings table the recipe's data
local function rename(row, settings)
  local theirs, values, sources = settings.columns, {}, {}
  for index, name in ipairs(json.keys(theirs)) do
    sources[index] = spelling(row, theirs[name])
    values[name] = not settings.format and json.typed(row, sources[index]) or row[sources[index]]
    if values[name] == nil then
      local message = 'columns.%s names "%s", which this row lacks; its columns are %s'
      problem.raise(nil, message, name, theirs[name], rows.column_list(row))
    end
  end
  for _, source in ipairs(settings.format and {} or sources) do
    row[source] = nil
  end
  for name, value in pairs(values) do
    row[name] = value
  end
end

---@param row table
---@param settings table the recipe's data
---@return table row a copy if it is from `format`, which may reuse its tables
local function without_ignored(row, settings)
  local kept = settings.format and with(row, {}) or row
  for _, key in ipairs(json.keys(row)) do
    for _, name in ipairs((settings.columns or {})[key] and {} or settings.ignore) do
      if key:lower() == name:lower() then
        kept[key] = nil
      end
    end
  end
  return kept
end

---@param row table as the reader gives it; it is changed
---@param settings table the recipe's data
---@return table? row nil if `format` skips it
function rows.adapt(row, settings)
  if settings.columns then
    rename(row, settings)
  end
  local result = row
  if settings.format then
    result = settings.format(rows.drop_nulls(row))
    if result ~= nil and not rows.is_object(result) then
      rows.refuse("the result of format", "a row such as { text = ... }, or nil", result)
    end
  end
  return result and settings.ignore and without_ignored(result, settings) or result
end

---@param row table
---@param settings table the recipe's data
---@param need string what the row lacks
---@param guess? ColumnGuess
---@return any never
function rows.refuse_columns(row, settings, need, guess)
  local naming = ". Build such a row with a format function, or name the columns in dataset { ... }:\n  "
  local advice = columns.is_header(row) and ". It looks like a header; remove any title above it"
    or columns.is_message(row)
      and '. It looks like one message; gather each conversation into one row, as {"messages": [...]}'
    or guess and not settings.format and naming .. columns.line(guess, settings.ignore)
    or not settings.format and ". Build such a row with a format function"
  return problem.raise(nil, "%s, but %s %s%s", need,
    settings.format and "format returned the columns" or "the columns with a value here are",
    rows.column_list(json.object(rows.drop_nulls(with(row, {})), json.keys(row))), advice or "")
end

---@param row table a standard one, and no pair
---@return "input_ids"|"completion"|"messages"|"text"
function rows.shape(row)
  return row.input_ids ~= nil and "input_ids" or row.completion ~= nil and "completion"
    or row.messages ~= nil and "messages" or "text"
end

return rows
