-- What a recipe's function is, as a hash of its words and of every value that it can reach. Comments, spacing
-- and the settings beside it change nothing. Checkpoints hold a reward's, so it must stay the same across
-- releases.
local json = require "native.json"
local library = require "recipe.library"
local patterns = require "recipe.patterns"
local sandbox = require "recipe.sandbox"
local system = require "native.system"

---@type table<function, string>
local BUILTIN_NAMES = { [ipairs {}] = "ipairs' iterator" }
for name, value in pairs(library.globals()) do
  for key, member in pairs(type(value) == "table" and value or { [""] = value }) do
    if type(member) == "function" and name .. "." .. key > (BUILTIN_NAMES[member] or "") then -- some have two
      BUILTIN_NAMES[member] = name .. "." .. key
    end
  end
end

---@param value any
---@return boolean
local function is_ours(value)
  return type(value) == "function" and not sandbox.words_of(value)
end

---A library may gain functions, so those that are in their usual places are left out.
---@param container table
---@param keys any[]
---@param add fun(value: any)
local function add_members(container, keys, add)
  for _, key in ipairs(keys) do
    local value = rawget(container, key)
    local name = BUILTIN_NAMES[value]
    if value ~= nil and not (is_ours(value) and (not name or name:match "(%w[%w_]*)%.?$" == key)) then
      add(key)
      add(value)
    end
  end
end

---@param action function the recipe's
---@param words string[] its own
---@param add fun(value: any)
local function add_function(action, words, add)
  local text = table.concat(words, " ")
  add(text)
  for index = 1, debug.getinfo(action, "u").nups do
    local name, value = debug.getupvalue(action, index)
    if name == "_ENV" and not text:find "_ENV" then
      add_members(value, words, add)
    elseif not name:find "^qlc_" then
      add(value)
    end
  end
end

---@param root function
---@return string[] parts
local function spell(root)
  local parts, numbers, queue = {}, { [root] = 1 }, { root --[[@as any]] }
  local function add(value)
    local is_reference = type(value) == "table" or type(value) == "function" or patterns.origin(value)
    if is_reference and not numbers[value] then
      queue[#queue + 1] = value
      numbers[value] = #queue
    end
    parts[#parts + 1] = is_reference and "#" .. numbers[value] or value == json.null and "null"
      or json.is_long(value) and tostring(value) or ("%q"):format(value)
  end
  for _, value in ipairs(queue) do
    parts[#parts + 1] = type(value)
    if type(value) == "table" then
      add_members(value, library.sorted_keys(value), add)
    elseif type(value) == "userdata" then
      add(patterns.origin(value))
    elseif is_ours(value) then
      add((assert(BUILTIN_NAMES[value])))
    else
      add_function(value, assert(sandbox.words_of(value)), add)
    end
  end
  return parts
end

---@param action function as the recipe wrote it
---@return string? hash nil if it holds what has no stable spelling, such as a table used as a key
return function(action)
  local spelled, parts = pcall(spell, action)
  return spelled and system.hash(table.concat(parts, "\n")) or nil
end
