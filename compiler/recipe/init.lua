-- Loads a recipe: runs its file in the sandbox, applies the overrides, and checks the result.
local check = require "recipe.check"
local overrides = require "recipe.overrides"
local problem = require "host.problem"
local sandbox = require "recipe.sandbox"
local scores = require "recipe.scores"
local source = require "recipe.source"
local tree = require "recipe.tree"
local vocabulary = require "recipe.vocabulary"

local recipe = {}

---@class Recipe
---@field file string as given
---@field text? string if it was given, and not read from the file
---@field name string the file's stem
---@field overrides string[] as given
---@field code? RecipeCode
---@field settings table checked, with defaults filled in and paths usable from the current folder
---@field where fun(key: string): string the "file:line" or "--set KEY" that set a key or its nearest parent
---@field given fun(key: string): boolean whether a key was written, and is not a default

---@class RecipeCode all the Lua behind the loss. A plan carries text, since bytecode obeys no sandbox.
---@field name string the file's, without its folder
---@field text string
---@field included Included
---@field overrides { text: string, included: Included }[]

---@param path string
---@param code RecipeCode
---@return RecipeNode
local function run(path, code)
  local node = sandbox.load(path, function()
    local value = vocabulary.run_file(path, code.text, {}, code.included)
    return vocabulary.to_node(value, { place = path, file = path })
  end)
  if node.constructor ~= "recipe" then
    problem.raise(path, "expected the file to end with `return recipe {...}`, found %s", tree.describe(node))
  end
  return node
end

---@param path string
---@param assignments? string[] each "KEY=VALUE"
---@param text? string in place of the file's
---@return Recipe
function recipe.load(path, assignments, text)
  local code = { name = path:match "[^/]*$", text = text or source.read(path), included = {}, overrides = {} }
  local node = run(path, code)
  for _, assignment in ipairs(assignments or {}) do
    local override = { text = assignment, included = {} }
    node = overrides.apply(node, assignment, override.included)
    code.overrides[#code.overrides + 1] = assignment:find "^loss[.=]" and override or nil
  end
  local settings, places = check(node)
  local name = code.name:gsub("(.)%.[^.]*$", "%1")
  settings.output = settings.output or tree.path({ file = path }, "out/" .. name)

  local function where(key)
    return places[key] or where(key:match "^(.*)%." or "")
  end
  local function given(key)
    return places[key] ~= nil
  end
  return {
    file = path, text = text, name = name, overrides = assignments or {}, code = code,
    settings = settings, where = where, given = given,
  }
end

---Runs a plan's code again, so that `scores.find` has its functions. It reads no file.
---@param code RecipeCode
function recipe.revive(code)
  local node = run(code.name, code)
  for _, override in ipairs(code.overrides) do
    node = overrides.apply(node, override.text, override.included)
  end
  local function register(part)
    if type(part.value) == "function" then
      scores.register(part.value, part.origin.place)
    end
    for _, child in pairs(part.children or {}) do
      register(child)
    end
  end
  register(assert(node.children).loss or {})
end

return recipe
