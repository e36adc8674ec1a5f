-- The GGUF container: typed metadata, a list of tensors, and then their data.
local drafts = require "export.drafts"
local json = require "native.json"
local progress = require "hub.progress"
local tensors = require "native.tensors"

local file = {}

local VERSION, ALIGNMENT, ARRAY = 3, 32, 9

file.TYPES = { F32 = 0, F16 = 1, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q4_K = 12, Q5_K = 13, Q6_K = 14, BF16 = 30 }

-- By Lua's name for a value's type: GGUF's number, and string.pack's letters. Integers in lists are signed.
local SCALARS = { integer = { 4, "I4" }, float = { 6, "f" }, boolean = { 7, "B" }, string = { 8, "s8" } }
local SIGNED = { 5, "i4" }

---@alias GgufMetadata table<string, boolean|number|string|table> lists are of one type, and not empty

---@class GgufTensor
---@field name string
---@field shape integer[] the columns, and then any rows and experts
---@field type integer
---@field write fun(put: fun(bytes: string), stream: file*)

---@param value any
---@return number|string
local function packable(value)
  return value == true and 1 or value or 0
end

---@param value boolean|number|string|table
---@return string
local function packed(value)
  local list = type(value) == "table" and value
  local first = list and (list[1] or "") or value
  local kind = SCALARS[math.type(first) or type(first)]
  if not list then
    return string.pack("<I4" .. kind[2], kind[1], packable(value))
  end
  kind = kind == SCALARS.integer and SIGNED or kind
  local parts = { string.pack("<I4I4I8", ARRAY, kind[1], #list) }
  for index, item in ipairs(list) do
    parts[index + 1] = string.pack("<" .. kind[2], packable(item))
  end
  return table.concat(parts)
end

---@param tensor GgufTensor
---@return integer
local function bytes_of(tensor)
  return tensors.row_bytes(tensor.type, tensor.shape[1]) * (tensor.shape[2] or 1) * (tensor.shape[3] or 1)
end

---@param metadata GgufMetadata
---@param list GgufTensor[]
---@return string header
---@return integer bytes of the data
local function header_of(metadata, list)
  local keys, offset = json.keys(metadata), 0
  local parts = { string.pack("<c4I4I8I8", "GGUF", VERSION, #list, #keys) }
  for _, key in ipairs(keys) do
    parts[#parts + 1] = string.pack("<s8", key) .. packed(metadata[key])
  end
  for _, tensor in ipairs(list) do
    local shape, bytes = tensor.shape, bytes_of(tensor)
    parts[#parts + 1] = string.pack("<s8I4" .. ("I8"):rep(#shape), tensor.name, #shape, table.unpack(shape))
      .. string.pack("<I4I8", tensor.type, offset)
    offset = offset + bytes + -bytes % ALIGNMENT
  end
  return table.concat(parts), offset
end

---@param path string
---@param metadata GgufMetadata
---@param list GgufTensor[]
function file.write(path, metadata, list)
  local header, total_bytes = header_of(metadata, list)
  local shown <close>, done_bytes = progress.start("writing", total_bytes), 0
  drafts.write(path, function(stream, put)
    put(header .. ("\0"):rep(-#header % ALIGNMENT))
    for _, tensor in ipairs(list) do
      local bytes = bytes_of(tensor)
      tensor.write(put, stream)
      put(("\0"):rep(-bytes % ALIGNMENT))
      done_bytes = done_bytes + bytes + -bytes % ALIGNMENT
      shown:update(done_bytes)
    end
  end)
end

return file
