-- The part of Lua's standard library that a recipe gets. Nothing in it depends on addresses, hashing or time.
-- It has no metatables or coroutines, so a recipe's code runs only when qlc calls it, under the limits.
local json = require "native.json"
local limits = require "host.limits"
local patterns = require "recipe.patterns"
local problem = require "host.problem"
local system = require "native.system"

local library = {}

local TYPE_ORDER = { number = 1, string = 2, boolean = 3 }

---@param a any
---@param b any
---@return boolean
local function precedes(a, b)
  if type(a) ~= type(b) then
    return TYPE_ORDER[type(a)] < TYPE_ORDER[type(b)]
  elseif type(a) == "boolean" then
    return b and not a
  end
  return a < b
end

---Numbers, then strings, then booleans.
---@param container table
---@return any[]
function library.sorted_keys(container)
  if type(container) ~= "table" then
    error("expected a table to loop over, found " .. type(container))
  end
  local keys = {}
  for key in next, container do
    if not TYPE_ORDER[type(key)] then
      error("a " .. type(key) .. " used as a key has no fixed order")
    end
    keys[#keys + 1] = key
  end
  table.sort(keys, precedes)
  return keys
end

local function sorted_pairs(container)
  local keys, position = library.sorted_keys(container), 0
  return function()
    repeat
      position = position + 1
    until keys[position] == nil or container[keys[position]] ~= nil
    return keys[position], rawget(container, keys[position])
  end
end

local function sorted_next(container, previous)
  for key, value in sorted_pairs(container) do
    if previous == nil or precedes(previous, key) then
      return key, value
    end
  end
  return nil
end

-- Lua's sort picks pivots by the clock, which would show in the order of equal items.
local function stable_sort(list, less)
  less = less or precedes
  local items, order = table.move(list, 1, #list, 1, {}), {}
  for position = 1, #items do
    order[position] = position
  end
  table.sort(order, function(i, j)
    return less(items[i], items[j]) or (i < j and not less(items[j], items[i]))
  end)
  for position, origin in ipairs(order) do
    list[position] = items[origin]
  end
end

local function plain_tostring(value)
  if value == json.null then
    return "null"
  end
  return (value == nil or TYPE_ORDER[type(value)] or json.is_long(value)) and tostring(value) or type(value)
end

local function plain_format(format, ...)
  if type(format) == "string" and format:gsub("%%%%", ""):find "%%[-+ #%d.]*p" then
    error "'%p' is not available in a recipe"
  end
  local values = table.pack(...)
  for position = 1, values.n do
    if values[position] ~= nil and not TYPE_ORDER[type(values[position])] then
      values[position] = plain_tostring(values[position])
    end
  end
  return string.format(format, table.unpack(values, 1, values.n))
end

local function print_notice(...)
  local values = table.pack(...)
  for position = 1, values.n do
    values[position] = plain_tostring(values[position])
  end
  system.notify(table.concat(values, "\t"))
end

-- Messages lose their position, which depends on where the recipe lies.
local function after_pcall(ok, result, ...)
  if not ok and (result == limits.OUT_OF_MEMORY or problem.is(result)) then
    error(result, 0)
  elseif not ok and type(result) == "string" then
    return false, limits.without_position(result)
  end
  return ok, result, ...
end

local function guarded_pcall(action, ...)
  return after_pcall(pcall(action, ...))
end

---@param name string
local function refuse(name)
  error(("'%s' is not available in a recipe"):format(name))
end

---@param name string
---@param original table
---@param changes table<string, function|false> false withholds a function
---@return table
local function copy_of(name, original, changes)
  local copy = {}
  for key, value in pairs(original) do
    copy[key] = changes[key] or value
    if changes[key] == false then
      copy[key] = function()
        refuse(name .. "." .. key)
      end
    end
  end
  return copy
end

local STRING_CHANGES = { format = plain_format, dump = false }

---What `("text"):method()` finds while a recipe runs.
library.string_methods = copy_of("string", string, STRING_CHANGES)

---Raises an error for the name of one of Lua's globals, which `globals` left out.
---@param name any
function library.refuse_withheld(name)
  if _G[name] ~= nil then
    refuse(name)
  end
end

---@param text any such as a table's cell
---@return any value anything but a string is already one
local function from_json(text)
  if type(text) ~= "string" then
    return text
  end
  local value, mistake = json.decode(text)
  return mistake and error("from_json: " .. mistake, 2) or value
end

---@return table<string, any> globals that share no table with qlc or another recipe
function library.globals()
  return {
    assert = assert, error = error, ipairs = ipairs, select = select, tonumber = tonumber, type = type,
    next = sorted_next, pairs = sorted_pairs, pcall = guarded_pcall, print = print_notice,
    tostring = plain_tostring, null = json.null, from_json = from_json,
    math = copy_of("math", math, { random = false, randomseed = false }),
    string = copy_of("string", string, STRING_CHANGES),
    table = copy_of("table", table, { sort = stable_sort }),
    utf8 = copy_of("utf8", utf8, {}),
    lpeg = copy_of("lpeg", patterns.library, {}),
  }
end

return library
