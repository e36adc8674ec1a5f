-- The functions that score answers. Settings hold only their names, which follow from what they are, so that
-- plans, fingerprints and diffs can treat them as any other value.
local identity_of = require "recipe.identity"
local problem = require "host.problem"
local sandbox = require "recipe.sandbox"

local scores = {}

---@type table<string, fun(answer: string, row: table): any>
local by_name = {}

---@param action function
---@param place string
---@return string name
function scores.register(action, place)
  local cause = "a plan cannot tell this function from others, since it reaches an iterator, a constructor "
    .. "or a table that is used as a key"
  local name = "function #" .. (identity_of(action) or problem.raise(place, cause))
  by_name[name] = function(answer, row)
    return sandbox.call(place, action, answer, row)
  end
  return name
end

---@param name string
---@return (fun(answer: string, row: table): any)?
function scores.find(name)
  return by_name[name]
end

return scores
