-- Resolves a recipe's adapters against the model: what each holds, and what the passes are told of it.
local fused = require "adapters.fused"
local json = require "native.json"
local peft = require "adapters.peft"
local problem = require "host.problem"
local replacements = require "adapters.replacements"
local score_head = require "adapters.score_head"
local selectors = require "recipe.selectors"

local adapters = {}

---@class AdapterTarget
---@field module string
---@field rank integer
---@field scale number
---@field path? string in PEFT's keys, if not the module's
---@field pieces? string[] see LoraTarget

---@class Adapter
---@field name string
---@field trainable boolean
---@field dropout number
---@field targets AdapterTarget[]
---@field dora? true
---@field whole? Replaceable[]
---@field embedding_rows? integer[]
---@field head_rows? integer[]
---@field saved boolean
---@field hash? string of a saved adapter's tensors, or the learning fingerprint of the recipe that makes it

---One entry of the recipe's `adapters`.
---@class AdapterEntry
---@field recipe Recipe
---@field model Model
---@field tables Tables
---@field settings table
---@field prefix string of its keys

---@param entry AdapterEntry
---@return Lora
local function new_lora(entry)
  local settings, linears = entry.settings, entry.model.linears
  local function where(key)
    return entry.recipe.where(entry.prefix .. key)
  end
  local lora = {
    targets = {}, dropout = settings.dropout, rslora = settings.rslora, dora = settings.dora, rows = {},
    whole = replacements.select(settings.modules_to_save or {}, entry.tables, where "modules_to_save"),
  }
  for index, module in ipairs(selectors.select_linears(settings.targets, linears, where "targets")) do
    lora.targets[index] = { module = module, rank = settings.rank, alpha = settings.alpha }
  end
  fused.warn_of_half(settings.targets, lora, entry.model, where "targets")
  local ids = replacements.token_ids(settings.train_tokens or {}, entry.tables, where "train_tokens")
  replacements.add_rows(lora, ids, entry.tables)
  return lora
end

---@param list table[]
---@param field string
---@return string the field's distinct values, in order
local function distinct(list, field)
  local seen = {}
  for _, item in ipairs(list) do
    local value = item[field]
    seen[json.encode(type(value) == "number" and value + 0.0 or value)] = true
  end
  return table.concat(json.keys(seen))
end

---@param lora Lora
---@return table<string, any> by the recipe's key, in a form that compares with ==
local function comparable(lora)
  local chosen = {}
  for _, whole in ipairs(lora.whole) do
    chosen[#chosen + 1] = whole.module ~= score_head.MODULE and whole or nil
  end
  return {
    rank = distinct(lora.targets, "rank"), alpha = distinct(lora.targets, "alpha"),
    targets = distinct(lora.targets, "module"), modules_to_save = distinct(chosen, "module"),
    dropout = lora.dropout, rslora = lora.rslora, dora = lora.dora,
  }
end

---A saved adapter's settings hold, so a recipe may repeat them but not contradict them.
---@param entry AdapterEntry
---@param saved Lora
local function check_agreement(entry, saved)
  local lora = new_lora(entry)
  local written, theirs = comparable(lora), comparable(saved)
  written.train_tokens, theirs.train_tokens = true, replacements.holds_all(saved, lora.rows)
  for _, key in ipairs(json.keys(written)) do
    if entry.recipe.given(entry.prefix .. key) and written[key] ~= theirs[key] then
      local format = "%s differs from that of the adapter saved in %s, whose settings hold; remove it"
      problem.raise(entry.recipe.where(entry.prefix .. key), format, key, saved.folder)
    end
  end
end

---@param entry AdapterEntry
---@param lora? Lora what an earlier recipe will have made of it
---@return Lora
local function lora_of(entry, lora)
  local settings = entry.settings
  local place = entry.recipe.where(entry.prefix .. "from")
  if settings.from then
    lora = problem.at(place, peft.read, settings.from, entry.model, entry.tables)
  elseif lora then
    lora = problem.at(place, score_head.as_saved, lora, entry.model)
  end
  if lora then
    check_agreement(entry, lora)
  end
  lora = lora or new_lora(entry)
  fused.refuse_dora(lora, entry.model, settings.from and place or entry.recipe.where(entry.prefix .. "dora"))
  for _, target in ipairs(lora.targets) do
    target.alpha = target.alpha * settings.scale
  end
  return lora
end

---@param settings table
---@param lora Lora
---@param model Model
---@param tables Tables
---@return Adapter
local function adapter_of(settings, lora, model, tables)
  local function unless_empty(list)
    return list[1] and list
  end
  local targets, paths = {}, fused.paths(lora.targets, model.linears)
  for index, target in ipairs(lora.targets) do
    local scale = target.alpha / (lora.rslora and math.sqrt(target.rank) or target.rank)
    targets[index] = {
      module = target.module, rank = target.rank, scale = scale,
      path = paths[target.module], pieces = lora.folder and target.pieces,
    }
  end
  return {
    name = settings.name, trainable = settings.trainable, targets = targets,
    dropout = settings.trainable and lora.dropout + 0.0 or 0.0,
    dora = lora.dora or nil, whole = unless_empty(lora.whole),
    embedding_rows = unless_empty(replacements.rows_of(lora, tables.embeddings.module)),
    head_rows = unless_empty(replacements.rows_of(lora, tables.head.module)),
    saved = lora.folder ~= nil, hash = lora.hash,
  }
end

---@param recipe Recipe
---@param model Model
---@param tables Tables
---@param results table<string, Lora> by the adapter's name, for those that come from a `result`
---@return Adapter[] adapters
---@return Lora[] loras the same adapters, as PEFT folders
function adapters.resolve(recipe, model, tables, results)
  local resolved, loras, names = {}, {}, {}
  for index, settings in ipairs(recipe.settings.adapters) do
    local prefix = "adapters." .. settings.name .. "."
    local entry = { recipe = recipe, model = model, tables = tables, settings = settings, prefix = prefix }
    loras[index], names[index] = lora_of(entry, results[settings.name]), settings.name
  end
  if model.scoring then
    score_head.assign(loras, recipe, model, tables.head)
  end
  if #loras > 0 then -- the base model alone is scored with its mean rows
    replacements.cover_added(loras, tables, recipe.where "adapters")
  end
  replacements.refuse_overlaps(loras, names, tables, recipe.where "adapters")
  for index, settings in ipairs(recipe.settings.adapters) do
    resolved[index] = adapter_of(settings, loras[index], model, tables)
  end
  return resolved, loras
end

---@param adapter Adapter
---@param linears table<string, Linear>
---@param width integer of the embeddings
---@return integer
local function parameters_of(adapter, linears, width)
  local total = width * (#(adapter.embedding_rows or {}) + #(adapter.head_rows or {}))
  for _, target in ipairs(adapter.targets) do
    local linear = linears[target.module]
    total = total + (linear.experts or 1) * target.rank * (linear.inputs + linear.outputs)
      + (adapter.dora and linear.outputs or 0)
  end
  for _, whole in ipairs(adapter.whole or {}) do
    total = total + (whole.fixed and 0 or whole.rows * whole.columns)
  end
  return total
end

---@param resolved Adapter[]
---@param model Model
---@return integer
function adapters.trainable_parameters(resolved, model)
  local linears, total = {}, 0
  for _, linear in ipairs(model.linears) do
    linears[linear.module] = linear
  end
  for _, adapter in ipairs(resolved) do
    total = total + (adapter.trainable and parameters_of(adapter, linears, model.embeddings.columns) or 0)
  end
  return total
end

return adapters
