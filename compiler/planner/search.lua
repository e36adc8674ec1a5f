-- Chooses how a job runs: the first of a short list of choices, fastest first, that fits the device.
local jobs = require "planner.job"
local problem = require "frontend.problem"

local search = {}

local MIB = 1 << 20

-- Products gain nothing from more rows than these.
local LIMITS = {
  cuda = { tokens = 8192, head_rows = 2048, staging_bytes = 64 * MIB, workspace_bytes = 32 * MIB },
  cpu = { tokens = 1024, head_rows = 256, staging_bytes = 8 * MIB },
}
local LEAST_HEAD_ROWS = 256

---@class Choices
---@field capacity Counts
---@field head_rows integer
---@field recompute boolean[] by layer
---@field fuse boolean
---@field gpu boolean
---@field staging_bytes integer
---@field workspace_bytes? integer

---@class Candidate
---@field choices Choices
---@field graph Graph
---@field arenas table<string, integer>
---@field peak table<string, integer>
---@field total_bytes integer
---@field fits boolean
---@field step_s number predicted, for a step of average examples
---@field step_tokens number
---@field dumps string

---@param job Job
---@return integer longest the most tokens in an example
---@return integer fullest the most in a step
local function token_bounds(job)
  local lengths = table.move(job.data.train.lengths, 1, job.data.train.examples, 1, {})
  table.sort(lengths)
  local longest, fullest = lengths[#lengths], 0
  for index = math.max(1, #lengths - job.recipe.settings.train.global_batch + 1), #lengths do
    fullest = fullest + lengths[index]
  end
  for _, length in ipairs(job.data.eval.lengths) do
    longest = math.max(longest, length)
  end
  return longest, math.max(longest, fullest)
end

---@param job Job
---@return integer[] capacities falling
local function token_capacities(job)
  local longest, fullest = token_bounds(job)
  local pinned = job.recipe.settings.execution.micro_batch_tokens
  if pinned and pinned < longest then
    local format = "micro_batch_tokens is %d, but the longest example has %d tokens and is never split"
    problem.raise(job.recipe.where "execution.micro_batch_tokens", format, pinned, longest)
  elseif pinned then
    return { math.min(pinned, fullest) }
  end
  local capacities = { math.max(longest, math.min(fullest, LIMITS[job.device.backend].tokens)) }
  while capacities[#capacities] > longest do
    capacities[#capacities + 1] = math.max(longest, capacities[#capacities] // 2)
  end
  return capacities
end

---@param job Job
---@param capacity Counts
---@return table load
---@return number step_tokens
local function average_step(job, capacity)
  local train, squares = job.data.train, 0
  for _, length in ipairs(train.lengths) do
    squares = squares + length * (length + 1) / 2
  end
  local examples = train.examples / math.ceil(train.examples / job.recipe.settings.train.global_batch)
  local length = train.tokens / train.examples
  local micro_batches = math.ceil(examples / (capacity.tokens // length))
  local each = examples / micro_batches
  return {
    micro_batches = micro_batches, keys_per_query = squares / train.tokens,
    tokens = math.ceil(each * length), targets = math.ceil(each * train.targets / train.examples),
    segments = math.ceil(each), examples = math.ceil(each),
  }, examples * length
end

---@param job Job
---@param tokens integer
---@param recompute boolean
---@param head_rows integer
---@return Choices
local function choices_of(job, tokens, recompute, head_rows)
  local limits, layers = LIMITS[job.device.backend], {}
  for layer = 1, job.model.layer_count do
    layers[layer] = recompute
  end
  local examples = math.min(job.recipe.settings.train.global_batch, tokens)
  return {
    capacity = { tokens = tokens, targets = tokens, segments = examples, examples = examples },
    head_rows = math.min(head_rows, tokens), recompute = layers, fuse = job.recipe.settings.execution.fuse,
    gpu = job.device.backend == "cuda", staging_bytes = limits.staging_bytes, workspace_bytes = limits.workspace_bytes,
  }
end

---@param job Job
---@param choices Choices
---@param with_dumps? boolean
---@return Candidate
local function lower(job, choices, with_dumps)
  local settings, device = job.recipe.settings, job.device
  local compute = device.precision == "fp32" and "f32" or device.precision
  local graph = job.model:build(choices.capacity, compute, settings.train.seed, settings.loss)
  local dumps = graph:lower(jobs.learning(job), choices, with_dumps)
  local arenas, peak = graph:memory()
  local total = arenas.device + device.reserve_bytes + (choices.gpu and 0 or arenas.pinned)
  local load, step_tokens = average_step(job, choices.capacity)
  return {
    choices = choices, graph = graph, arenas = arenas, peak = peak, total_bytes = total, dumps = dumps,
    fits = total <= (device.capacity_bytes or total), step_s = graph:step_seconds(load, device),
    step_tokens = step_tokens,
  }
end

---@param job Job
---@return Choices[]
local function list_choices(job)
  local pinned, limits = job.recipe.settings.execution.recompute, LIMITS[job.device.backend]
  local capacities, list = token_capacities(job), {}
  for _, recompute in ipairs(pinned and { pinned == "all" } or { false, true }) do
    for _, tokens in ipairs(capacities) do
      list[#list + 1] = choices_of(job, tokens, recompute, limits.head_rows)
    end
    list[#list + 1] = choices_of(job, capacities[#capacities], recompute, LEAST_HEAD_ROWS)
  end
  return list
end

---@param job Job
---@param with_dumps? boolean
---@return Candidate best or, if nothing fits, the smallest
function search.run(job, with_dumps)
  local candidate
  for _, choices in ipairs(list_choices(job)) do
    if candidate then
      candidate.graph:release()
    end
    candidate = lower(job, choices, with_dumps)
    if candidate.fits then
      break
    end
  end
  return candidate
end

return search
