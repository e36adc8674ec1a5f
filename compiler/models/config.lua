-- Checked reading of a config.json or adapter_config.json. A null is the same as an absent key.
local graphs = require "native.graph"
local json = require "native.json"
local problem = require "host.problem"

local configs = {}

local MAX_SIZE, MAX_LAYERS, MAX_HEAD_SIZE = 1 << 20, 1024, graphs.MAX_HEAD_SIZE
configs.MAX_SIZE = MAX_SIZE
local ACTIVATIONS = {
  silu = "silu", swish = "silu",
  gelu_new = "gelu_tanh", gelu_fast = "gelu_tanh", gelu_pytorch_tanh = "gelu_tanh",
}

---@class Config
---@field path string
---@field values table
---@field effective table<string, any> what has been read and is not at its default, from every section
---@field private prefix string
local Config = {}
Config.__index = Config

---@param path string
---@return Config
function configs.read(path)
  return setmetatable({ path = path, values = json.read(path), effective = {}, prefix = "" }, Config)
end

---@param key string
---@return any
function Config:get(key)
  local value = self.values[key]
  if value ~= json.null then
    return value
  end
  return nil
end

---@param key string
---@return boolean present even if null
function Config:has(key)
  return self.values[key] ~= nil
end

---@param key string
---@return string path with its sections
function Config:path_of(key)
  return self.prefix .. key
end

---For values that reach the fingerprint in another form.
---@return Config
function Config:unrecorded()
  local twin = { path = self.path, values = self.values, effective = {}, prefix = self.prefix }
  return setmetatable(twin, Config)
end

---Records a value that shapes the model, for the learning fingerprint. The key goes without its section,
---since versions of transformers save one setting in different places.
---@generic T
---@param key string
---@param value T
---@param default? T
---@return T value
function Config:record(key, value, default)
  if value ~= default then
    self.effective[key] = value
  end
  return value
end

---@param key string
---@param expected string
---@return any never
function Config:refuse(key, expected)
  local found = self:get(key) == nil and "is missing" or "is " .. json.encode(self:get(key)):sub(1, 120)
  return problem.raise(self.path, "%s %s; this version takes %s", self:path_of(key), found, expected)
end

---@param key string
---@return Config nested empty if the key is absent
function Config:section(key)
  local values = self:get(key) or {}
  if type(values) ~= "table" or json.is_array(values) and #values > 0 then
    self:refuse(key, "an object")
  end
  local prefix = self:path_of(key) .. "."
  local section = { path = self.path, values = values, effective = self.effective, prefix = prefix }
  return setmetatable(section, Config)
end

---@param key string
---@param kind "integer"|"string"
---@return any[]? list none if the key is absent
function Config:list(key, kind)
  local list = self:get(key)
  local sound = list == nil or json.is_array(list)
  for _, item in ipairs(sound and list or {}) do
    sound = sound and (math.type(item) or type(item)) == kind
  end
  if not sound then
    self:refuse(key, "a list of " .. (kind == "string" and "names" or "whole numbers"))
  end
  return list
end

---@param key string
---@param default? integer
---@return integer
function Config:size(key, default)
  local value = self:get(key) or default
  value = type(value) == "number" and math.tointeger(value)
  return value and value >= 1 and value <= MAX_SIZE and self:record(key, value, default)
    or self:refuse(key, "a whole number from 1 to " .. MAX_SIZE)
end

---@param key string
---@param default? integer
---@return integer
function Config:layer_count(key, default)
  local count = self:size(key, default)
  return count <= MAX_LAYERS and count or self:refuse(key, ("at most %d"):format(MAX_LAYERS))
end

---@param key string
---@param default? number
---@return number
function Config:number(key, default)
  local value = self:get(key) or default
  return type(value) == "number" and value >= 0 and self:record(key, value, default)
    or self:refuse(key, "a number from 0 up")
end

---@param key string
---@param default? number
---@return number
function Config:positive(key, default)
  return self:number(key, default) > 0 and self:number(key, default) or self:refuse(key, "a number above 0")
end

---@private
---@param read fun(self: Config, key: string, default: any): any
---@param key string
---@param default? number
---@return any
function Config:optional(read, key, default)
  if self:get(key) ~= nil or (default and not self:has(key)) then
    return read(self, key, default)
  end
  self:record(key, "off", not default and "off" or nil)
end

---Here null is not the default, but switches the setting off.
---@param key string
---@param default? integer
---@return integer?
function Config:optional_size(key, default)
  return (self:optional(self.size, key, default))
end

---@param key string
---@param default? number
---@return number?
function Config:optional_positive(key, default)
  return (self:optional(self.positive, key, default))
end

---@param key string
---@param default number
---@return number
function Config:rate(key, default)
  local rate = self:number(key, default)
  return rate < 1 and rate or self:refuse(key, "a rate below 1")
end

---@param key string
---@param count integer
---@return number[]
function Config:factors(key, count)
  local list = self:get(key)
  local sound = type(list) == "table" and #list == count
  for index = 1, count do
    sound = sound and type(list[index]) == "number" and list[index] > 0
  end
  return sound and self:record(key, list) or self:refuse(key, ("a list of %d numbers above 0"):format(count))
end

---@param key string
---@param default "silu"|"gelu_tanh"
---@return "silu"|"gelu_tanh"
function Config:activation(key, default)
  local name = self:get(key) == nil and default or ACTIVATIONS[self:get(key)]
  return name and self:record(key, name, default)
    or self:refuse(key, table.concat(json.keys(ACTIVATIONS), ", "))
end

---@param key string the one to blame
---@param size number
---@return integer size
function Config:require_head_size(key, size)
  return size % 8 == 0 and size <= MAX_HEAD_SIZE and math.tointeger(size)
    or self:refuse(key, ("heads of 8, 16 and so on to %d elements, not %g"):format(MAX_HEAD_SIZE, size))
end

---@param key string
---@param default boolean
---@return boolean
function Config:flag(key, default)
  local value = self:get(key)
  if value ~= nil and type(value) ~= "boolean" then
    self:refuse(key, "true or false")
  end
  return self:record(key, value == nil and default or value == true, default)
end

---Refuses settings that would change the result and that we do not implement. The default `false` also
---stands for an empty list or object.
---@param defaults table<string, any>
function Config:require_default(defaults)
  for _, key in ipairs(json.keys(defaults)) do
    local value, default = self:get(key), defaults[key]
    local empty = default == false and type(value) == "table" and next(value) == nil
    if value ~= nil and value ~= default and not empty then
      self:refuse(key, "only " .. (default and json.encode(default) or "models and adapters without it"))
    end
  end
end

return configs
