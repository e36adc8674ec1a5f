-- Checked reading of a config.json or adapter_config.json. A null is the same as an absent key.
local json = require "native.json"
local problem = require "frontend.problem"

local configs = {}

local MAX_SIZE, MAX_LAYERS = 1 << 20, 1024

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
  return problem.raise(self.path, "%s%s %s; this version takes %s", self.prefix, key, found, expected)
end

---@param key string
---@return Config nested empty if the key is absent
function Config:section(key)
  local values = self:get(key) or {}
  if type(values) ~= "table" then
    self:refuse(key, "an object")
  end
  local prefix = self.prefix .. key .. "."
  local section = { path = self.path, values = values, effective = self.effective, prefix = prefix }
  return setmetatable(section, Config)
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
---@return integer
function Config:layer_count(key)
  local count = self:size(key)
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
