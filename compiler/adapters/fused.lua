-- PEFT's adapters of experts, which wrap the module that holds the stacks. The first stack's wrapper lies
-- inside the second's, as its base_layer, and a lone one has the module's own path.
local problem = require "host.problem"
local system = require "native.system"
local values = require "recipe.values"

local fused = {}

---@param module string
---@return string
local function holder_of(module)
  return module:match "^(.*)%."
end

---@param targets { module: string }[]
---@param linears Linear[]
---@return table<string, string> paths in PEFT's keys, by the module of each stack among the targets
function fused.paths(targets, linears)
  local chosen, paths, last = {}, {}, {}
  for _, target in ipairs(targets) do
    chosen[target.module] = true
  end
  for _, linear in ipairs(linears) do
    if linear.experts and chosen[linear.module] then
      local holder = holder_of(linear.module)
      if last[holder] then
        paths[last[holder]] = holder .. ".base_layer"
      end
      paths[linear.module], last[holder] = holder, linear.module
    end
  end
  return paths
end

---Where a saved adapter has its tensors for a linear layer, if it has any.
---@param linear Linear
---@param factor fun(path: string, letter: string): { rows: integer, columns: integer }? if still unclaimed
---@return string? path
---@return string[]? pieces in its place, if they go by the checkpoint's names, as each expert's own do
function fused.find(linear, factor)
  local pieces = {}
  for index, tensor in ipairs(linear.stored or {}) do
    pieces[index] = tensor:gsub("%.weight$", "")
  end
  for _, piece in ipairs(pieces) do
    if factor(piece:gsub("%*", "0"), "A") then
      return nil, pieces
    end
  end
  if not linear.experts then
    return (factor(linear.module, "A") or factor(linear.module, "B")) and linear.module or nil
  end
  local holder = holder_of(linear.module)
  local a, b = factor(holder, "A"), factor(holder, "B")
  if factor(holder .. ".base_layer", "A") then
    return holder .. ".base_layer"
  end
  return a and b and a.columns == linear.inputs and b.rows == linear.outputs and holder or nil
end

---@param lora Lora
---@param model Model
---@param place string
function fused.refuse_dora(lora, model, place)
  local parameters = {}
  for _, linear in ipairs(lora.dora and model.linears or {}) do
    parameters[linear.module] = linear.parameter
  end
  for _, target in ipairs(lora.targets) do
    if parameters[target.module] then
      local format = "DoRA cannot adapt experts or their router, such as %s, since PEFT has none there; "
        .. 'leave them out, as targets = { "self_attn.*" } does'
      problem.raise(place, format, target.module)
    end
  end
end

---The usual list of a dense MLP's names takes all of a shared expert, but only one of the two stacks.
---@param selectors string|string[]
---@param lora Lora
---@param model Model
---@param place string
function fused.warn_of_half(selectors, lora, model, place)
  local function names(module)
    return type(selectors) == "table" and values.is_listed(module, selectors --[[@as string[] ]])
  end
  local stacks = {}
  for module in pairs(fused.paths(lora.targets, model.linears)) do
    stacks[module:match "[^.]*$"] = true
  end
  local means_all = names "down_proj" and (names "gate_proj" or names "up_proj")
  if means_all and stacks.down_proj and not stacks.gate_up_proj then
    system.notify(place .. ": warning: 'down_proj' takes the routed experts' too, but not their gate and up; "
      .. "add 'gate_up_proj' for those, or give down_proj's path to leave the experts alone")
  end
end

---@param adapters Adapter[]
---@param test fun(adapter: Adapter): boolean
---@return boolean found whether one that passes the test adapts experts
local function any_on_experts(adapters, test)
  for _, adapter in ipairs(adapters) do
    for _, target in ipairs(adapter.targets) do
      if target.path and test(adapter) then
        return true
      end
    end
  end
  return false
end

---@param adapters Adapter[]
---@return boolean skips whether one with dropout adapts experts, which drop nothing
function fused.skips_dropout(adapters)
  return any_on_experts(adapters, function(adapter) return adapter.dropout > 0 end)
end

---@param adapters Adapter[]
---@return boolean
function fused.trains_experts(adapters)
  return any_on_experts(adapters, function(adapter) return adapter.trainable end)
end

return fused
