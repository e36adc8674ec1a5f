-- Resolves a recipe's adapters against the model: which modules each adapts, and its PEFT files.
local json = require "native.json"
local peft = require "frontend.peft"
local problem = require "frontend.problem"
local selectors = require "frontend.selectors"

local adapters = {}

---@class AdapterTarget
---@field module string
---@field rank integer
---@field scale number

---@class Adapter
---@field name string
---@field trainable boolean
---@field dropout number
---@field targets AdapterTarget[]
---@field saved boolean
---@field hash? string of a saved adapter's tensors

---@param recipe Recipe
---@param settings table
---@param model Model
---@return string[]
local function selected_modules(recipe, settings, model)
  local names = {}
  for index, linear in ipairs(model.linears) do
    names[index] = linear.module
  end
  return selectors.select(settings.targets, names, recipe.where("adapters." .. settings.name .. ".targets"))
end

---A saved adapter's settings hold, so a recipe may repeat them but not contradict them.
---@param recipe Recipe
---@param settings table
---@param saved LoraSettings
---@param model Model
local function check_agreement(recipe, settings, saved, model)
  local prefix = "adapters." .. settings.name .. "."
  local written = { rank = settings.rank, alpha = settings.alpha, dropout = settings.dropout }
  if recipe.given(prefix .. "targets") then
    written.targets = selected_modules(recipe, settings, model)
  end
  for _, key in ipairs(json.keys(written)) do
    local theirs = key == "targets" and saved.modules or saved[key]
    local differs = key == "targets" and json.encode(theirs) ~= json.encode(written[key])
      or key ~= "targets" and theirs ~= written[key]
    if recipe.given(prefix .. key) and differs then
      local format = "%s differs from that of the adapter saved in %s, whose settings hold; remove it"
      problem.raise(recipe.where(prefix .. key), format, key, settings.from)
    end
  end
end

---@param recipe Recipe
---@param settings table
---@param model Model
---@return LoraSettings
local function lora_settings(recipe, settings, model)
  if settings.from then
    local place = recipe.where("adapters." .. settings.name .. ".from")
    local saved = problem.at(place, peft.read, settings.from, model.linears)
    check_agreement(recipe, settings, saved, model)
    return saved
  end
  return {
    rank = settings.rank, alpha = settings.alpha, dropout = settings.dropout, rslora = false,
    modules = selected_modules(recipe, settings, model),
  }
end

---@param recipe Recipe
---@param model Model
---@return Adapter[] adapters
---@return table<string, table> configs each trained adapter's adapter_config.json, by its name
function adapters.resolve(recipe, model)
  local resolved, configs = {}, {}
  for index, settings in ipairs(recipe.settings.adapters) do
    local lora = lora_settings(recipe, settings, model)
    lora.alpha = lora.alpha * settings.scale
    local scale, targets = lora.alpha / (lora.rslora and math.sqrt(lora.rank) or lora.rank), {}
    for position, module in ipairs(lora.modules) do
      targets[position] = { module = module, rank = lora.rank, scale = scale }
    end
    resolved[index] = {
      name = settings.name, trainable = settings.trainable, dropout = lora.dropout + 0.0, targets = targets,
      saved = settings.from ~= nil, hash = lora.hash,
    }
    configs[settings.name] = settings.trainable and peft.config(lora, model.linears) or nil
  end
  return resolved, configs
end

---@param resolved Adapter[]
---@param model Model
---@return integer
function adapters.trainable_parameters(resolved, model)
  local edges, total = {}, 0
  for _, linear in ipairs(model.linears) do
    edges[linear.module] = linear.inputs + linear.outputs
  end
  for _, adapter in ipairs(resolved) do
    for _, target in ipairs(adapter.trainable and adapter.targets or {}) do
      total = total + target.rank * edges[target.module]
    end
  end
  return total
end

return adapters
