-- Everything that a recipe settles before any choice about execution: model, adapters, device, data, steps.
local adapters = require "adapters"
local data = require "data"
local files = require "native.files"
local fingerprints = require "job.fingerprints"
local hardware = require "hardware"
local inputs = require "data.inputs"
local lengths = require "data.lengths"
local losses = require "losses"
local models = require "models"
local optimizer_groups = require "job.optimizer_groups"
local preference_pairs = require "data.pairs"
local problem = require "host.problem"
local replacements = require "adapters.replacements"
local results = require "job.results"
local rollouts = require "job.rollouts"
local summaries = require "data.summary"
local teachers = require "job.teachers"

local jobs = {}

---@class Job
---@field recipe Recipe
---@field model Model
---@field device Device
---@field adapters Adapter[]
---@field tables Tables
---@field loras Lora[] the adapters as PEFT folders
---@field earlier table<string, Job> by the name of the adapter that is its result
---@field data Summary
---@field data_is_assumed boolean
---@field lengths? Lengths
---@field sharing? Sharing
---@field sampling? JobSampling once it has been asked for
---@field trainable_parameters integer
---@field origin? Origin of a trained adapter, whose stamp the weights must match as they load

---An adapter inside the output would be lost when the run replaces that folder.
---@param job Job
local function check_output(job)
  local output = job.recipe.settings.output
  for index, lora in ipairs(job.loras) do
    if lora.folder and not files.is_outside(lora.folder, output) then
      local format = "%s is inside this recipe's output, %s; give the recipe another output"
      local place = job.recipe.where("adapters." .. job.adapters[index].name .. ".from")
      problem.raise(place, format, lora.folder, output)
    end
  end
end

---@param recipe Recipe
---@param model? Model
---@param chain string[] the recipes whose results led to this one
---@return Job job without a device
local function open_learning(recipe, model, chain)
  model = model or models.open(recipe)
  local job = { recipe = recipe, model = model, tables = replacements.tables(recipe, model) }
  local earlier, taken = results.open(job, chain, open_learning)
  job.earlier = earlier
  job.adapters, job.loras = adapters.resolve(recipe, model, job.tables, taken)
  job.trainable_parameters = adapters.trainable_parameters(job.adapters, model)
  check_output(job)
  return job
end

---Opens all but the data, which `prepare_data` or `estimate_data` adds.
---@param recipe Recipe
---@param model? Model the recipe's, if it is open already, with its teacher if that is needed
---@return Job
function jobs.open(recipe, model)
  local job = open_learning(recipe, model, {})
  if not model then
    teachers.open(job)
  end
  job.device = hardware.resolve(recipe, job.model.parameters)
  return job
end

---A result is known by its recipe's learning fingerprint, which covers that recipe's tokens.
---@param job Job
---@param add_data fun(job: Job)
local function identify_results(job, add_data)
  for _, adapter in ipairs(job.adapters) do
    local earlier = job.earlier[adapter.name]
    if earlier then
      local place = job.recipe.where("adapters." .. adapter.name .. ".from")
      earlier.device = job.device
      problem.at(place, teachers.open, earlier)
      problem.at(place, add_data, earlier)
      adapter.hash = fingerprints.learning(earlier)
    end
  end
end

---@param job Job
---@param tokens_path? string
local function read_data(job, tokens_path)
  local model = job.model
  local config = model:text_settings()
  config.vocab_size = math.min(config.vocab_size, (model.teacher or model).vocabulary)
  job.data = data.prepare(job.recipe, model.source, config, tokens_path)
  model:check_lengths(job.recipe, job.data, "model")
  teachers.check_lengths(job)
  job.data_is_assumed = false
end

---@param job Job
---@param tokens_path? string
function jobs.prepare_data(job, tokens_path)
  identify_results(job, jobs.prepare_data)
  read_data(job, tokens_path)
end

---The pair that takes the most memory has one token of prompt, and two answers that fill max_length.
---@param settings table the recipe's
---@param length integer max_length
---@return { length: integer, prompt: integer?, answer: integer? }
local function longest_example(settings, length)
  local pair = { length = 2 * length - 1, prompt = 1, answer = length - 1 }
  return preference_pairs.wanted_by(settings.loss) and pair or { length = length }
end

---Reads the data if it is here, and otherwise takes one step's worth of examples at max_length.
---@param job Job
function jobs.estimate_data(job)
  identify_results(job, jobs.estimate_data)
  if inputs.are_here(job.recipe) then
    return read_data(job)
  end
  local settings = job.recipe.settings
  local max_length = lengths.assumed(settings.data)
  local function split(examples)
    local shape, each = longest_example(settings, max_length), {}
    for index = 1, examples do
      each[index] = shape.length
    end
    local tokens = examples * shape.length
    return {
      examples = examples, tokens = tokens, targets = tokens - examples, lengths = each,
      prompt_tokens = shape.prompt and examples * shape.prompt,
      unseen_keys = shape.prompt and examples * shape.answer * shape.answer,
    }
  end
  local evaluated = 0
  job.data = summaries.new(settings.data.shuffle)
  for _, source in ipairs(settings.data.sources or { settings.data }) do
    local examples = (source.eval or source.eval_split or source.holdout > 0) and 1 or 0
    summaries.count_source(job.data, source.name, 0, examples)
    evaluated = evaluated + examples
  end
  job.data.hash, job.data.longest = "", max_length
  job.data.train, job.data.eval = split(settings.train.global_batch), split(evaluated)
  job.data_is_assumed = true
end

---@param split { targets: integer?, tokens: integer? }
---@return boolean whether enough rows predict nothing to repay skipping them
function jobs.has_few_targets(split)
  return (split.targets or 0) < 0.9 * (split.tokens or 0)
end

---What the passes need to know about what is learned.
---@param job Job
---@return table
function jobs.learning(job)
  local settings = job.recipe.settings
  local optimizer = settings.train.optimizer
  return {
    quantized = teachers.with_quantized(job), adapters = job.adapters,
    vocabulary = job.tables.size,
    beta1 = optimizer.betas[1], beta2 = optimizer.betas[2], eps = optimizer.eps,
    groups = optimizer_groups(optimizer), clip = settings.train.clip, evaluate = job.data.eval.examples > 0,
    fuse = settings.execution.fuse, fp8 = job.device.precision == "fp8",
    few_targets = jobs.has_few_targets(job.data.train),
    sampling = losses.find(settings.loss).sampling,
    dropout = settings.loss.dropout, examples = job.data.train.examples + job.data.eval.examples,
    sampled_targets = rollouts.most_targets(job),
  }
end

return jobs
