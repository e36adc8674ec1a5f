-- PEFT's adapter folders: reading a saved one, and writing the config of ours.
local configs = require "models.config"
local files = require "native.files"
local json = require "native.json"
local problem = require "frontend.problem"
local safetensors = require "native.safetensors"
local system = require "native.system"

local peft = {}

---@class LoraSettings
---@field rank integer
---@field alpha number
---@field dropout number
---@field rslora boolean
---@field modules string[] in the model's order
---@field hash? string

local PLAIN_LORA = {
  peft_type = "LORA", bias = "none", lora_bias = false, use_dora = false, use_qalora = false,
  rank_pattern = false, alpha_pattern = false, modules_to_save = false, trainable_token_indices = false,
  layer_replication = false, target_parameters = false, alora_invocation_tokens = false,
}

---@param module string
---@param letter "A"|"B"
---@return string
local function key_of(module, letter)
  return ("base_model.model.%s.lora_%s.weight"):format(module, letter)
end

---@param module string
---@return string
local function last_name(module)
  return module:match "[^.]*$"
end

---The modules that the file has tensors for. Every tensor must be accounted for.
---@param path string
---@param rank integer
---@param linears Linear[]
---@return string[] modules
---@return string hash
local function saved_modules(path, rank, linears)
  local tensors, hash = safetensors.describe(path)
  local unclaimed, modules = {}, {}
  for _, tensor in ipairs(tensors) do
    unclaimed[tensor.name] = tensor
  end
  local function claim(key, rows, columns)
    local tensor = unclaimed[key] or problem.raise(path, "%s is missing", key)
    if tensor.rows ~= rows or tensor.columns ~= columns then
      local format = "%s is %d x %d, but this model at rank %d needs %d x %d"
      problem.raise(path, format, key, tensor.rows, tensor.columns, rank, rows, columns)
    end
    unclaimed[key] = nil
  end
  for _, linear in ipairs(linears) do
    if unclaimed[key_of(linear.module, "A")] or unclaimed[key_of(linear.module, "B")] then
      claim(key_of(linear.module, "A"), rank, linear.inputs)
      claim(key_of(linear.module, "B"), linear.outputs, rank)
      modules[#modules + 1] = linear.module
    end
  end
  local stray = json.keys(unclaimed)[1]
  if stray or #modules == 0 then
    local expected = key_of(linears[1].module, "A")
    problem.raise(path, "found the key %s, where keys such as %s were expected", stray or "(none)", expected)
  end
  return modules, hash
end

---@param config Config
---@param modules string[]
local function warn_of_idle_targets(config, modules)
  local listed, used, idle = config:get "target_modules", "." .. table.concat(modules, "\n.") .. "\n", {}
  for _, name in ipairs(type(listed) == "table" and listed or {}) do
    idle[#idle + 1] = not used:find("." .. tostring(name) .. "\n", 1, true) and tostring(name) or nil
  end
  if #idle > 0 then
    local format = "warning: %s: the targets %s have no tensors, and are left out"
    system.notify(format:format(config.path, table.concat(idle, ", ")))
  end
end

---@param folder string
---@param linears Linear[]
---@return LoraSettings
function peft.read(folder, linears)
  local config = configs.read(files.join(folder, "adapter_config.json"))
  config:require_default(PLAIN_LORA)
  local rank, dropout = config:size("r", 8), config:number("lora_dropout", 0)
  local alpha = config:get "lora_alpha" or 8 -- a negative `scale` gives a negative one
  local modules, hash = saved_modules(files.join(folder, "adapter_model.safetensors"), rank, linears)
  warn_of_idle_targets(config, modules)
  return {
    rank = rank,
    alpha = type(alpha) == "number" and alpha or config:refuse("lora_alpha", "a number"),
    dropout = dropout < 1 and dropout or config:refuse("lora_dropout", "a rate below 1"),
    rslora = config:flag("use_rslora", false),
    modules = modules,
    hash = hash,
  }
end

---A short name stands for its modules when all of them are adapted; any other goes by its full path.
---@param modules string[]
---@param linears Linear[]
---@return string[]
local function target_names(modules, linears)
  local adapted, partial, names = {}, {}, {}
  for _, module in ipairs(modules) do
    adapted[module] = true
  end
  for _, linear in ipairs(linears) do
    partial[last_name(linear.module)] = partial[last_name(linear.module)] or not adapted[linear.module]
  end
  for _, module in ipairs(modules) do
    names[partial[last_name(module)] and module or last_name(module)] = true
  end
  return json.keys(names)
end

---@param lora LoraSettings
---@param linears Linear[]
---@return table config all of adapter_config.json but the base model's name
function peft.config(lora, linears)
  return {
    peft_type = "LORA",
    task_type = "CAUSAL_LM",
    r = lora.rank,
    lora_alpha = math.tointeger(lora.alpha) or lora.alpha,
    lora_dropout = lora.dropout + 0.0,
    use_rslora = lora.rslora,
    target_modules = target_names(lora.modules, linears),
    bias = "none",
    fan_in_fan_out = false,
    inference_mode = true,
  }
end

return peft
