-- The functions that a recipe calls: constructors, `include` and `:with`. A constructor copies its table into
-- a tree at once, and returns a sealed handle to it.
local derive = require "recipe.derive"
local files = require "native.files"
local library = require "recipe.library"
local problem = require "host.problem"
local sandbox = require "recipe.sandbox"
local source = require "recipe.source"
local stdlib = require "stdlib"
local tree = require "recipe.tree"

local vocabulary = {}

local MAX_DEPTH = 16

---@type SchemaField
vocabulary.RECIPE = { kind = "choice", constructors = { "recipe" } }

---@type table<table, RecipeNode>
local sealed = setmetatable({}, { __mode = "k" })

---@param value any
---@param origin RecipeOrigin where it was written
---@param depth? integer
---@return RecipeNode
function vocabulary.to_node(value, origin, depth)
  depth = depth or 0
  if sealed[value] then
    return sealed[value]
  elseif type(value) ~= "table" then
    return { value = value, origin = origin }
  elseif depth >= MAX_DEPTH then
    problem.raise(origin.place, "a table holds itself, or tables nest deeper than %d levels", MAX_DEPTH)
  end
  local children = {}
  for _, key in ipairs(library.sorted_keys(value)) do
    children[key] = vocabulary.to_node(value[key], sandbox.origin(value, key) or origin, depth + 1)
  end
  return { children = children, origin = origin }
end

local Handle = {}

---@param node RecipeNode
---@return table
local function seal(node)
  local handle = setmetatable({}, Handle)
  sealed[handle] = node
  return handle
end

-- While an override is read, no file is running.
---@type RecipeOrigin
local outside_files

---@param argument any
---@return RecipeNode
local function argument_node(argument)
  return vocabulary.to_node(argument, sandbox.origin(argument) or sandbox.caller() or outside_files)
end

local function with(handle, changes)
  local base, node = sealed[handle], argument_node(changes)
  local has_keys = node.children and not node.constructor and not node.children[1]
  if not (base and base.constructor == "recipe" and has_keys) then
    error "expected RECIPE:with { key = value, ... }"
  end
  local derived = assert(derive.merge(vocabulary.RECIPE, derive.inherit(base), node))
  return seal { constructor = "recipe", children = derived.children, origin = node.origin }
end

function Handle.__index(handle, key)
  if key ~= "with" then
    local format = "%s cannot be read or changed in place; derive from a recipe with RECIPE:with { ... }"
    error(format:format(tree.describe(sealed[handle])))
  end
  return with
end

function Handle.__newindex(handle)
  Handle.__index(handle)
end

---@param name string
---@return function
local function constructor(name)
  return function(argument, ...)
    local node = argument_node(argument == nil and {} or argument)
    if node.constructor or ... ~= nil or not (node.children or stdlib.constructors[name].positional) then
      error(("%s takes one plain table: %s { key = value, ... }"):format(name, name))
    end
    return seal(tree.construct(name, node))
  end
end

---@param chain string[] the files being run, outermost first
---@param path string
local function refuse_cycle(chain, path)
  for _, outer in ipairs(chain) do
    if files.absolute(outer) == files.absolute(path) then
      error(("recipes include each other: %s -> %s"):format(table.concat(chain, " -> "), path))
    end
  end
end

---@alias Included table<string, { text: string, included: Included }> by the names that `include` was given

---@param chain string[]
---@param included Included a file that is not yet among them is read, and added
---@return function
local function includer(chain, included)
  return function(name)
    if not sandbox.is_loading() then -- cached tokens would outlive a change to the file
      error "include cannot be called from format or a reward; call it at the top of the file"
    elseif type(name) ~= "string" or not name:find "^[^\0]*%.lua$" then
      error("include takes the path of a .lua file, found " .. tree.describe(argument_node(name)))
    end
    local path = tree.path({ file = chain[#chain] }, name)
    if not included[name] then
      refuse_cycle(chain, path)
      local text = problem.at((sandbox.caller() or outside_files).place, source.read, path)
      included[name] = { text = text, included = {} }
    end
    local value = vocabulary.run_file(path, included[name].text, chain, included[name].included)
    local node = sealed[value]
    if value == nil then
      error(path .. " returns nothing")
    end
    return node and node.constructor == "recipe" and seal(derive.inherit(node)) or value
  end
end

---@param chain string[]
---@param included Included
---@return table<string, function>
local function functions(chain, included)
  local result = { include = includer(chain, included) }
  for name in pairs(stdlib.constructors) do
    result[name] = constructor(name)
  end
  return result
end

---@param path string
---@param text string
---@param outer string[] the files that led to this one
---@param included Included
---@return any
function vocabulary.run_file(path, text, outer, included)
  local chain = table.move(outer, 1, #outer, 1, {})
  chain[#chain + 1] = path
  return sandbox.run_file(path, text, functions(chain, included))
end

---@param expression string
---@param origin RecipeOrigin
---@param included Included
---@return RecipeNode
function vocabulary.evaluate(expression, origin, included)
  outside_files = origin
  return vocabulary.to_node(sandbox.evaluate(expression, functions({}, included)), origin)
end

return vocabulary
