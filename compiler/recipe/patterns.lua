-- LPeg as a recipe gets it. A pattern cannot be looked into, so each that a recipe makes as it loads is
-- remembered with the call that made it.
local lpeg = require "lpeg"

local patterns = { recording = false }

local FUNCTIONS = { "B", "C", "Carg", "Cb", "Cc", "Cf", "Cg", "Cmt", "Cp", "Cs", "Ct", "P", "R", "S", "V" }
local OPERATORS = { "__add", "__div", "__len", "__mul", "__pow", "__sub", "__unm" }

---@type table<userdata, table>
local origins = setmetatable({}, { __mode = "k" })

---@param name string
---@param make function
---@return function
local function recorded(name, make)
  return function(...)
    local pattern = make(...)
    if patterns.recording and not origins[pattern] then -- it may be one of the arguments
      origins[pattern] = table.pack(name, ...)
    end
    return pattern
  end
end

patterns.library = { match = lpeg.match, type = lpeg.type }
for _, name in ipairs(FUNCTIONS) do
  patterns.library[name] = recorded(name, lpeg[name])
end

local metatable = getmetatable(lpeg.P(true))
metatable.__index = patterns.library
for _, name in ipairs(OPERATORS) do
  metatable[name] = recorded(name, metatable[name])
end

---@param value any
---@return table? call the function's name and its arguments
function patterns.origin(value)
  return origins[value]
end

return patterns
