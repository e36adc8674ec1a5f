-- `--set KEY=VALUE`: turns each into the changes that `:with` would be given.
local derive = require "recipe.derive"
local problem = require "host.problem"
local sandbox = require "recipe.sandbox"
local tree = require "recipe.tree"
local values = require "recipe.values"
local vocabulary = require "recipe.vocabulary"

local overrides = {}

---Whether a value is meant as Lua beyond doubt, so that its failure is reported and not taken as a string.
---@param field? SchemaField
---@param text string
---@return boolean
local function is_code(field, text)
  if field and values.takes_only_text(field) then
    return text:find "^[\"']" ~= nil or values.is_listed(text:match "^(%w+)%s*[{(\"']", field.constructors)
  elseif field and (field.single or field.shorthand) then -- a path may hold brackets and apostrophes
    local argument = text:match "^[%w_]*%s*%(?%s*(.-)%s*%)?$"
    return (text:find "^%(?[\"']" or argument:find "^{" or argument:find "^([\"']).*%1$") ~= nil
  end
  return text:find "[{(\"']" ~= nil
end

---@param field? SchemaField
---@param text string
---@param origin RecipeOrigin
---@param included Included
---@return RecipeNode?
local function read_value(field, text, origin, included)
  local function evaluate()
    return vocabulary.evaluate(text, origin, included)
  end
  if text == "nil" then
    return nil
  elseif is_code(field, text) then
    return sandbox.load(origin.place, evaluate)
  elseif field and values.is_listed(text, field.constructors) and not field.shorthand then
    return tree.construct(text, { children = {}, origin = origin })
  elseif not (field and (values.takes_only_text(field) or field.shorthand or field.single)) then
    local ok, node = pcall(sandbox.load, origin.place, evaluate)
    if ok and (type(node.value) == "number" or type(node.value) == "boolean") then
      return node
    end
  end
  return { value = text, origin = origin }
end

---@param recipe RecipeNode
---@param assignment string
---@param included Included
---@return RecipeNode
function overrides.apply(recipe, assignment, included)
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
    return read_value(field, text, changes.origin, included)
  end
  return assert(derive.merge(vocabulary.RECIPE, recipe, changes))
end

return overrides
