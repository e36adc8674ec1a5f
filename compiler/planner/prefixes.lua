-- Whether a step's examples share the tokens that they begin with, and what packing then makes of real steps.
local losses = require "losses"
local packing = require "native.packing"
local problem = require "host.problem"
local rollouts = require "job.rollouts"

local prefixes = {}

local LEAST_GAIN = 0.03 -- of a step's tokens; less is not worth reading every example twice
local MOST_TARGETS = 4 -- for each token of a micro-batch
local ENDLESS = (1 << 31) - 1
local ONE_OF_EACH = { tokens = 1, targets = 1, segments = 1, examples = 1 }
local DROPOUT = "dropout would tell the copies apart"

---@class Sharing
---@field on boolean
---@field sample? SampledSteps if it is on, and the data is here
---@field obstacle? string why it is off, though it would pay

---@class SampledSteps
---@field native Sample
---@field known table<string, Packed> by capacity and replicas

---@param sample SampledSteps
---@param limits { tokens: integer?, targets: integer?, segments: integer?, examples: integer? }
---@param replicas integer
---@return Packed
function prefixes.pack(sample, limits, replicas)
  local tokens, segments = limits.tokens or ENDLESS, limits.segments or ENDLESS
  local targets, examples = limits.targets or MOST_TARGETS * tokens, limits.examples or ENDLESS
  local key = table.concat({ tokens, targets, segments, examples, replicas }, " ")
  local capacity = { tokens = tokens, targets = targets, segments = segments, examples = examples }
  sample.known[key] = sample.known[key] or sample.native:pack(capacity, replicas)
  return sample.known[key]
end

---@param packed Packed
---@return number share of the examples' tokens that is not computed
function prefixes.saved_share(packed)
  return packed.saved_tokens / (packed.tokens + packed.saved_tokens)
end

---@param job Job
---@param name string of an input with a row for each token
---@return string? obstacle if the copies of a token may differ in it
local function obstacle_in(job, name)
  if name == "dropout_keys" then
    return job.recipe.settings.loss.dropout ~= false and DROPOUT or nil
  elseif name == "lengths" then
    local format = "positions rotate otherwise in examples beyond %d tokens"
    local above = math.min(job.model.long_above or ENDLESS, (job.model.teacher or {}).long_above or ENDLESS)
    return rollouts.workload(job).longest > above and format:format(above) or nil
  elseif name == "token_paths" then
    return "router_loss counts each example's own tokens"
  end
  return name ~= "tokens" and name ~= "positions" and ("the loss reads %s of each token"):format(name) or nil
end

---A row can serve several examples only if it follows from its prefix alone.
---@param job Job
---@return string?
local function find_obstacle(job)
  local graph, obstacle = job.model:build(ONE_OF_EACH, "f32", 0, job.recipe.settings.loss), nil
  local names = packing.token_inputs(graph)
  graph:release()
  for _, adapter in ipairs(job.adapters) do
    names[#names + 1] = (adapter.dropout or 0) > 0 and "dropout_keys" or nil
  end
  for _, name in ipairs(names) do
    obstacle = obstacle or obstacle_in(job, name)
  end
  return obstacle
end

---@param job Job
---@return SampledSteps?
local function sample_of(job)
  local parents, steps = {}, rollouts.workload(job).sample or {}
  for index, segment in ipairs(losses.find(job.recipe.settings.loss).segments) do
    parents[index] = segment.parent or 0
  end
  return steps[1] and { native = packing.sample(steps, parents), known = {} }
end

---@param job Job
---@return Sharing
local function decide(job)
  local pin = job.recipe.settings.execution.share_prefixes
  local sample = pin ~= false and sample_of(job) or nil
  if not (pin or sample and prefixes.saved_share(prefixes.pack(sample, {}, 1)) >= LEAST_GAIN) then
    return { on = false }
  end
  local obstacle = find_obstacle(job)
  if obstacle and pin then
    problem.raise(job.recipe.where "execution.share_prefixes", "prefixes cannot be shared: %s", obstacle)
  end
  return { on = not obstacle, sample = not obstacle and sample or nil, obstacle = obstacle }
end

---@param job Job
---@return Sharing
function prefixes.of(job)
  job.sharing = job.sharing or decide(job)
  return job.sharing
end

---A shared row is a target once for each example that trains it.
---@param job Job
---@return boolean whether a step has more targets than rows
function prefixes.outnumbered(job)
  local sample = prefixes.of(job).sample
  local packed = sample and prefixes.pack(sample, {}, 1)
  return packed ~= nil and packed.targets > packed.tokens
end

return prefixes
