-- Everything that a recipe settles before any choice about execution: model, adapters, device, data, steps.
local adapters = require "frontend.adapters"
local data = require "data"
local files = require "native.files"
local hardware = require "planner.hardware"
local models = require "models"
local problem = require "frontend.problem"

local jobs = {}

---@class Job
---@field recipe Recipe
---@field model Model
---@field device Device
---@field adapters Adapter[]
---@field adapter_configs table<string, table>
---@field data Summary
---@field data_is_assumed boolean

---An adapter inside the output would be lost when the run replaces that folder.
---@param recipe Recipe
local function check_output(recipe)
  for _, adapter in ipairs(recipe.settings.adapters) do
    if adapter.from and not files.is_outside(adapter.from, recipe.settings.output) then
      local format = "%s is inside this recipe's output, %s; give the recipe another output"
      local place = recipe.where("adapters." .. adapter.name .. ".from")
      problem.raise(place, format, adapter.from, recipe.settings.output)
    end
  end
end

---Opens all but the data, which `prepare_data` or `estimate_data` adds.
---@param recipe Recipe
---@param model? Model the recipe's, if it is open already
---@return Job
function jobs.open(recipe, model)
  check_output(recipe)
  model = model or models.open(recipe)
  local resolved, configs = adapters.resolve(recipe, model)
  local device = hardware.resolve(recipe, model.parameters)
  local job = { recipe = recipe, model = model, device = device }
  job.adapters, job.adapter_configs = resolved, configs
  return job
end

---@param job Job
---@param tokens_path? string
function jobs.prepare_data(job, tokens_path)
  job.data = data.prepare(job.recipe, job.model.source, job.model.config.values, tokens_path)
  job.data_is_assumed = false
end

---@param job Job
---@return boolean
local function has_data(job)
  local settings = job.recipe.settings.data
  for _, path in ipairs(settings.files or {}) do
    if not files.exists(path) then
      return false
    end
  end
  return not settings.eval or files.exists(settings.eval)
end

---Reads the data if it is here, and otherwise takes one step's worth of examples at max_length.
---@param job Job
function jobs.estimate_data(job)
  if has_data(job) then
    return jobs.prepare_data(job)
  end
  local settings = job.recipe.settings
  local function split(examples)
    local length, lengths = settings.data.max_length, {}
    for index = 1, examples do
      lengths[index] = length
    end
    local tokens = examples * length
    return { examples = examples, tokens = tokens, targets = tokens - examples, lengths = lengths }
  end
  local evaluates = settings.data.eval or settings.data.holdout > 0
  job.data = {
    hash = "", shuffle = settings.data.shuffle, dropped = {}, truncated = 0, calls_omitted = 0,
    train = split(settings.train.global_batch), eval = split(evaluates and 1 or 0),
  }
  job.data_is_assumed = true
end

---What the passes need to know about what is learned.
---@param job Job
---@return table
function jobs.learning(job)
  local settings, quantized = job.recipe.settings, {}
  for index, linear in ipairs(settings.quant.kind == "none" and {} or job.model.linears) do
    quantized[index] = linear.module
  end
  local optimizer = settings.train.optimizer
  return {
    quantized = quantized, double_quant = settings.quant.double_quant, adapters = job.adapters,
    beta1 = optimizer.betas[1], beta2 = optimizer.betas[2], eps = optimizer.eps,
    weight_decay = optimizer.weight_decay, clip = settings.train.clip, evaluate = job.data.eval.examples > 0,
    fuse = settings.execution.fuse,
  }
end

return jobs
