-- The strings that pass between processes and into the cache: batches of rows, and of their examples.
local columns = require "data.columns"
local json = require "native.json"
local problem = require "host.problem"
local readers = require "data.readers"
local rows = require "data.rows"
local tokens = require "native.tokens"

local batches = {}

local BATCH_BYTES = 1 << 17
local ROW = "<i4i4s1s4" -- position, file, place, JSON text
local RESULT = "<i4i4s1s1" -- position, file, place, and why the row is dropped or else "" and an EXAMPLE
local EXAMPLE = "<s4s4s1s4s4BB" -- ids, labels, segments, fields as JSON, note, truncated, empty_answer

---@class RowOrigin
---@field position integer in the order of use
---@field file integer among the inputs
---@field place string continues the file's name

---@class ExampleSize
---@field segments? integer[]
---@field length integer
---@field targets integer
---@field prompt? integer tokens before its last answer, if the loss samples

---@class PackedExample: ExampleSize an Example whose lists are strings of 32-bit integers
---@field ids string
---@field labels string
---@field fields? table<string, number[]>
---@field note? string
---@field truncated boolean
---@field is_piece? boolean of a row that was split
---@field empty_answer boolean

---@param paths DataFiles
---@param position_of fun(number: integer): integer? for rows numbered from 1; nil leaves one out
---@return fun(): string? next_batch
function batches.of_rows(paths, position_of)
  return coroutine.wrap(function()
    local number, records, bytes = 0, {}, 0
    for file, path in ipairs(paths) do
      local before = number
      readers.read(path, paths.reading or {}, function(place, text)
        number = number + 1
        local position = position_of(number)
        if position then
          records[#records + 1], bytes = ROW:pack(position, file, place, text), bytes + #text
        end
        if bytes >= BATCH_BYTES then
          coroutine.yield(table.concat(records))
          records, bytes = {}, 0
        end
      end)
      if number == before then
        problem.raise(path, "the file has no rows")
      end
    end
    coroutine.yield(records[1] and table.concat(records))
  end)
end

---@param text string
---@return table row
local function decode(text)
  local row, mistake = json.decode(text, true)
  if mistake then
    local cause = text:sub(-2) == "}," and "the line ends with a comma"
      or text:find "^%s*{%s*'" and "JSON takes double quotes"
    problem.raise(cause or nil, "%s", mistake)
  end
  return rows.is_object(row) and row or columns.is_conversation(row) and { messages = row }
    or rows.refuse("a row", "a {...} object", row)
end

---Calls `action` for each row of a batch. Its problems are given the row's place.
---@param batch string
---@param paths string[]
---@param action fun(row: table, origin: RowOrigin): string
---@return string results joined
function batches.map_rows(batch, paths, action)
  local results, origin = {}, {}
  local ok, cause = xpcall(function()
    local offset = 1
    while offset <= #batch do
      local position, file, place, text, after = ROW:unpack(batch, offset)
      origin.position, origin.file, origin.place, offset = position, file, place, after
      results[#results + 1] = action(decode(text), origin)
    end
  end, debug.traceback)
  return ok and table.concat(results) or problem.at(paths[origin.file] .. origin.place, error, cause, 0)
end

---@param packed PackedExample
---@return Example
function batches.unpack(packed)
  local ids, labels = tokens.unpack(packed.ids), tokens.unpack(packed.labels)
  return {
    ids = ids, labels = labels,
    segments = packed.segments, fields = packed.fields, note = packed.note, truncated = packed.truncated,
  }
end

---@param example Example
---@return string
local function write_example(example)
  local segments = example.segments and tokens.pack(example.segments) or ""
  local fields = example.fields and json.encode(example.fields) or ""
  return EXAMPLE:pack(tokens.pack(example.ids), tokens.pack(example.labels), segments, fields,
    example.note or "", example.truncated and 1 or 0, example.empty_answer and 1 or 0)
end

---@param origin RowOrigin
---@param example? Example
---@param reason? string why there is none
---@return string
function batches.result(origin, example, reason)
  local head = RESULT:pack(origin.position, origin.file, origin.place, reason or "")
  if not example then
    return head
  end
  return head .. write_example(example)
end

---@param results string
---@param offset integer
---@return PackedExample
---@return integer offset after it
local function read_example(results, offset)
  local ids, labels, segments, fields, note, truncated, empty_answer, after =
    EXAMPLE:unpack(results, offset)
  return {
    ids = ids, labels = labels, segments = segments ~= "" and tokens.unpack(segments) or nil,
    fields = fields ~= "" and json.decode(fields) or nil, note = note ~= "" and note or nil,
    length = #ids // 4, targets = tokens.count_targets(labels),
    truncated = truncated == 1, empty_answer = empty_answer == 1,
  }, after
end

---@param example Example
---@return PackedExample
function batches.pack(example)
  return (read_example(write_example(example), 1))
end

---@param results string what `result` gave, joined
---@param visit fun(position: integer, file: integer, place: string, example: PackedExample?, reason: string)
function batches.each_result(results, visit)
  local offset = 1
  while offset <= #results do
    local position, file, place, reason, after = RESULT:unpack(results, offset)
    local example
    if reason == "" then
      example, after = read_example(results, after)
    end
    visit(position, file, place, example, reason)
    offset = after
  end
end

return batches
