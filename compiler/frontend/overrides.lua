-- `--set KEY=VALUE`: turns each into the changes that `:with` would be given.
local derive = require "frontend.derive"
local problem = require "frontend.problem"
local sandbox = require "frontend.sandbox"
local stdlib = require "stdlib"
local tree = require "frontend.tree"
local values = require "frontend.values"
local vocabulary = require "frontend.vocabulary"

local overrides = {}

---Whether the text is taken as a string, given what it is as Lua.
---@param field? Field
---@param text string
---@param node? Node nil if the text fails as Lua
---@return boolean
local function is_bare(field, text, node)
  local takes_only_text = field and values.takes_only_text(field)
  if not node then
    return takes_only_text or not text:find "[{(\"']"
  elseif node.children or node.value == nil or type(node.value) == "string" then
    return text:find "^[%a_][%w_]*$" ~= nil and text ~= "nil" -- a global's name, such as `table`
  end
  return takes_only_text or (field ~= nil and field.shorthand ~= nil)
end

---@param field? Field
---@param text string
---@param origin Origin
---@return Node?
local function read_value(field, text, origin)
  local is_constructor = field and field.constructors and not field.shorthand and stdlib.constructors[text]
  if is_constructor then
    return tree.construct(text, { children = {}, origin = origin })
  end
  local ok, node = pcall(sandbox.load, origin.place, function()
    return vocabulary.evaluate(text, origin)
  end)
  if is_bare(field, text, ok and node or nil) then
    return { value = text, origin = origin }
  elseif not ok then
    error(node, 0)
  end
  return (node.children or node.value ~= nil) and node or nil
end

---@param recipe Node
---@param assignment string
---@return Node
function overrides.apply(recipe, assignment)
  local key, text = assignment:match "^([%w_.-]+)=(.*)$"
  if not key or ("." .. key .. "."):find("..", 1, true) then
    local format = "--set %s: expected KEY=VALUE, such as train.global_batch=32"
    error(problem.new(format:format(assignment), problem.USAGE))
  end
  local changes = { origin = { place = "--set " .. key } }
  local leaf = changes
  for part in key:gmatch "[^.]+" do
    leaf.children = { [part] = { origin = changes.origin } }
    leaf = leaf.children[part]
  end
  function leaf.resolve(field)
    return read_value(field, text, changes.origin)
  end
  return assert(derive.merge(vocabulary.RECIPE, recipe, changes))
end

return overrides
