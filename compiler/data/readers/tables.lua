-- The rows of a table, from the records of CSV, TSV or a sheet: finds the header beneath any title, and names
-- each record's cells by it.
local json = require "native.json"
local native = require "native.reader"
local problem = require "host.problem"
local rows = require "data.rows"

local tables = {}

local MAX_TITLE_RECORDS, MAX_NAME_BYTES = 20, 64
local TITLE_HINT = "if a title stands above the header, remove it"

-- Names that show a record to be the header, and whose cells a row cannot do without.
local USUAL_NAMES = "text prompt completion instruction output response question answer messages "
  .. "conversations chosen rejected"
local OPTIONAL = { system = true, tools = true }

---@alias RecordCells (string|false)[] false is a cell whose value is unknown

---@class Records
---@field advance fun(self: self): string?, RecordCells the next place, and its cells; none is blank

---@class Table
---@field path string
---@field open fun(headings: integer): Records to be closed; the first `headings` are read as headers
---@field is_sparse? boolean records end at their last value

---@param cell string|false
---@return string
local function trimmed(cell)
  local first = cell and cell:find "%S"
  return cell and first and cell:match(".*%S", first) or ""
end

---@param reading Reading
---@return table<string, boolean> names in lower case
local function known_names(reading)
  local known = {}
  for name in USUAL_NAMES:gmatch "%S+" do
    known[name] = true
  end
  for ours, theirs in pairs(reading.columns or {}) do
    known[theirs:lower()] = not OPTIONAL[ours]
  end
  for _, name in ipairs(reading.ignore or {}) do
    known[name:lower()] = nil
  end
  return known
end

---@class Shape
---@field width integer up to the last value
---@field filled integer
---@field known integer cells that are known names
---@field is_names boolean each value could be a column's name
---@field is_prose boolean some value is more than a word

---@param cells RecordCells
---@param known table<string, boolean>
---@return Shape
local function shape_of(cells, known)
  local shape = { width = 0, filled = 0, known = 0, is_names = true, is_prose = false }
  for column, cell in ipairs(cells) do
    local text = trimmed(cell)
    if text ~= "" then
      shape.width, shape.filled = column, shape.filled + 1
      shape.known = shape.known + (known[text:lower()] and 1 or 0)
      shape.is_names = shape.is_names and #text <= MAX_NAME_BYTES and text:find "^[%a_#\x80-\xFF]" ~= nil
      shape.is_prose = shape.is_prose or text:find "[^%w_]" ~= nil
    end
  end
  return shape
end

---@param line string
---@param reading Reading
---@return boolean
function tables.is_header_line(line, reading)
  local cells = {}
  for cell in line:gmatch '[^\t,;"]+' do
    cells[#cells + 1] = cell
  end
  local shape = shape_of(cells, known_names(reading))
  return shape.is_names and shape.known > 1
end

---A record beneath the first is the header only where the first could not be: it leaves columns without a
---name, or has none of the names that rows need.
---@param shape Shape
---@param above { width: integer, is_prose: boolean } the records above, together
---@param reading Reading
---@return boolean
local function is_header(shape, above, reading)
  if shape.width > above.width then
    return shape.is_names and (shape.known > 0 or above.is_prose and above.width == 1)
  end
  return above.is_prose and not reading.has_format and shape.known > 0
    and (shape.known == shape.filled or shape.is_names and shape.known > 1)
end

---@param source Table
---@param reading Reading
---@return integer position of the header among the records
function tables.find_header(source, reading)
  local records <close>, known, above = source.open(MAX_TITLE_RECORDS + 1), known_names(reading), nil
  for position = 1, MAX_TITLE_RECORDS + 1 do
    local ok, place, cells = pcall(records.advance, records) -- a mistake is met again, and reported then
    local shape = ok and place and shape_of(cells, known)
    if shape and above and is_header(shape, above, reading) then
      return position
    elseif not shape or shape.known > 0 then
      break
    end
    above = above or { width = 0, is_prose = true }
    above.width, above.is_prose = math.max(above.width, shape.width), above.is_prose and shape.is_prose
  end
  return 1
end

---@class Header
---@field cells RecordCells
---@field keys (string|false)[] each named column's JSON key, with its colon
---@field least integer the cells that a row needs
---@field at string such as "line 1"

---@param source Table
---@param place string
---@param cells RecordCells
---@param reading Reading
---@return Header
local function read_header(source, place, cells, reading)
  if #cells > rows.MAX_COLUMNS then
    problem.raise(source.path .. place, "more columns than the limit of %d", rows.MAX_COLUMNS)
  end
  local header = { cells = cells, keys = {}, at = place:match "row %d+" or ("line " .. place:sub(2)) }
  local known, seen = known_names(reading), {}
  for column, cell in ipairs(cells) do
    local name = trimmed(cell)
    if seen[name] then
      problem.raise(source.path .. place, 'two columns are named "%s"', name)
    end
    seen[name], header.keys[column] = name ~= "", name ~= "" and json.encode(name) .. ":"
    header.least = known[name:lower()] and column or header.least
  end
  header.least = header.least or 1
  return header
end

---As where files were joined end to end.
---@param header Header
---@param cells RecordCells
---@return boolean
local function repeats(header, cells)
  for column, cell in ipairs(header.cells) do
    if cells[column] ~= cell then
      return false
    end
  end
  return #cells == #header.cells
end

---@param source Table
---@param header Header
---@param place string
---@param cells RecordCells
---@return string json in which a cell that the record lacks is null
local function row_of(source, header, place, cells)
  local keys = header.keys
  if not source.is_sparse and (#cells > #keys or #cells < header.least) then
    local format = "the row has %d cell%s, but the header on %s has %d; quote each cell that holds "
      .. "the delimiter or a line break, or %s"
    local plural = #cells == 1 and "" or "s"
    problem.raise(source.path .. place, format, #cells, plural, header.at, #keys, TITLE_HINT)
  end
  for column = 2, #cells do -- pandas leaves its index unnamed
    if not keys[column] and (cells[column] or "") ~= "" then
      local format = "column %d has a value, but no name on %s; name it, or %s"
      problem.raise(source.path .. place, format, column, header.at, TITLE_HINT)
    end
  end
  return native.row(keys, cells, source.is_sparse and '""' or "null")
    or problem.raise(source.path .. place, "a cell is not UTF-8")
end

---@param source Table
---@param reading Reading
---@param take TakeRow
---@param header_position? integer if it is known
function tables.read(source, reading, take, header_position)
  header_position = header_position or tables.find_header(source, reading)
  local records <close>, position, header = source.open(header_position), 0, nil
  for place, cells in records.advance, records do
    position = position + 1
    if position == header_position then
      header = read_header(source, place, cells, reading)
    elseif header and not repeats(header, cells) then
      take(place, row_of(source, header, place, cells))
    end
  end
end

return tables
