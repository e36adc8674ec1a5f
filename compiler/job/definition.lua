-- The settings that make an adapter one recipe's and not another's, by the keys that --set takes. A run
-- stamps them on its outputs. They need no data and no saved adapter, and leave out the evaluation rows, the
-- hardware and the length. The weights are known by their values, so models' names are left out too.
local chats = require "text.chat"
local fingerprints = require "job.fingerprints"
local flat = require "host.flat"
local json = require "native.json"
local selectors = require "recipe.selectors"
local system = require "native.system"
local with = require "host.with"

local definition = {}

---@param modules string[]
---@return string text that differs for any other modules
function definition.targets(modules)
  local names = {}
  for _, module in ipairs(modules) do
    names[module:match "[^.]*$"] = true
  end
  local hash = system.hash(table.concat(modules, " ")):sub(1, 8)
  return ("%d modules #%s: %s"):format(#modules, hash, table.concat(json.keys(names), " "))
end

---@param recipe Recipe
---@param model Model
---@param adapter table its settings
---@return string
function definition.selected(recipe, model, adapter)
  local place = recipe.where("adapters." .. adapter.name .. ".targets")
  return definition.targets(selectors.select_linears(adapter.targets, model.linears, place))
end

---What the hashes of their tensors leave out, since it is in adapter_config.json.
---@param adapters Adapter[]
---@return table<string, string> hashes of each frozen adapter's scales, by its name
function definition.scales(adapters)
  local hashes = {}
  for _, adapter in ipairs(adapters) do
    local scales = {}
    for index, target in ipairs(adapter.targets) do
      scales[index] = ("%.9g"):format(target.scale)
    end
    hashes[adapter.name] = not adapter.trainable and system.hash(table.concat(scales, " ")) or nil
  end
  return hashes
end

---A saved adapter's own settings hold, and the run records the hash of its tensors.
---@param recipe Recipe
---@param model Model
---@return table<string, table>
local function adapters_of(recipe, model)
  local adapters = {}
  for _, adapter in ipairs(recipe.settings.adapters) do
    adapters[adapter.name] = (adapter.from or adapter.result)
        and { from = "a saved adapter", trainable = adapter.trainable, scale = adapter.scale }
      or with(adapter, { kind = false, name = false, targets = definition.selected(recipe, model, adapter) })
  end
  return adapters
end

---@param data table its settings
---@return table source with files by their names alone, since a project may move
local function source_of(data)
  local names = {}
  for index, path in ipairs(data.files or {}) do
    names[index] = path:match "([^/]*)/*$"
  end
  local sources = data.sources and {}
  for position, source in ipairs(data.sources or {}) do
    sources[tostring(position)] = source_of(source)
  end
  return {
    kind = data.kind, files = names, hub = data.hub, subset = data.subset, split = data.split,
    weight = data.weight ~= 1 and data.weight or nil, sources = sources,
  }
end

---@param template? table the recipe's
---@param source Source
---@return string?
local function template_of(template, source)
  if template and source:file "tokenizer.json" then
    return template.name or ("#" .. system.hash(chats.text_of(template)))
  end
end

---@param recipe Recipe
---@param model Model
---@return table<string, any>
function definition.of(recipe, model)
  local settings, values = recipe.settings, {}
  local train, teacher = settings.train, settings.loss.teacher
  local loss = with(fingerprints.without_idle(settings.loss), { teacher = (teacher or {}).weights or false })
  local nested = {
    model = {
      config = with(model.config.effective, { dtype = false }), weights = settings.model.weights,
      chat_template = template_of(settings.model.chat_template, model.source),
    },
    quant = model.quantized and "stored" or settings.quant,
    adapters = adapters_of(recipe, model),
    loss = fingerprints.canonical({ loss = loss }).loss,
    data = source_of(settings.data),
    train = with(
      fingerprints.canonical { optimizer = train.optimizer, schedule = train.schedule },
      { global_batch = train.global_batch, clip = train.clip, seed = train.seed }
    ),
  }
  for key, value in pairs(flat.of(nested)) do
    values[key:gsub("%.kind$", "")] = fingerprints.canonical(value)
  end
  return values
end

return definition
