-- How many answers a training step samples at once. Their cache is planned for the worst case, in which each
-- runs to its limit, and takes the bytes that the step's activations leave between steps.
local job_sampling = require "job.sampling"
local with = require "host.with"

local places = {}

local MOST_PLACES = 256 -- more rows than these no longer hide behind the reading of the weights
local PREFILL_TOKENS, LEAST_PREFILL_TOKENS = { cuda = 2048, cpu = 256 }, 128

---@class SamplingChoices
---@field places integer
---@field cache_rows integer
---@field prefill_tokens integer

---@class SamplingPrice
---@field cache_bytes integer
---@field waves integer in which a replica's answers run
---@field seconds number of a step
---@field streaming_s number of those, which the memory levels count already

---@param job Job
---@param replicas integer
---@return integer
local function prompts_of(job, replicas)
  local step = math.min(job.recipe.settings.train.global_batch, job.data.train.examples)
  return math.ceil(step / replicas)
end

---@param wanted JobSampling
---@param count integer of places
---@param prefill_tokens integer at most
---@return SamplingChoices
local function choices_for(wanted, count, prefill_tokens)
  local groups = math.ceil(count / wanted.group)
  return {
    places = count, prefill_tokens = math.min(prefill_tokens, groups * wanted.longest_prompt),
    cache_rows = groups * (wanted.longest_prompt - 1) + count * (wanted.max_new_tokens + 1),
  }
end

---The search plans with these, so that they fit if anything does.
---@param job Job
---@param capacity Counts
---@return SamplingChoices?
function places.fewest(job, capacity)
  local wanted = job_sampling.of(job)
  return wanted and choices_for(wanted, 1, math.min(capacity.tokens, LEAST_PREFILL_TOKENS))
end

---Whole groups in equal waves, and then equal parts of one group.
---@param job Job
---@param replicas integer
---@param capacity Counts
---@return SamplingChoices[] options from the most places to the fewest; none for a loss that does not sample
function places.options(job, replicas, capacity)
  local wanted, prompts, options = job_sampling.of(job), prompts_of(job, replicas), {}
  local most = math.min(MOST_PLACES, capacity.tokens)
  local prefill_tokens = math.min(capacity.tokens, PREFILL_TOKENS[job.device.backend])
  for waves = 1, wanted and prompts + wanted.group - 1 or 0 do
    local count = waves <= prompts and math.ceil(prompts / waves) * wanted.group
      or math.ceil(wanted.group / (waves - prompts + 1))
    if count <= most then
      options[#options + 1], most = choices_for(assert(wanted), count, prefill_tokens), count - 1
    end
  end
  return options
end

---@param job Job
---@return integer passes over the weights that sampling adds to a step, at the least
function places.least_passes(job)
  local wanted = job_sampling.of(job)
  return wanted and wanted.max_new_tokens or 0
end

---@param job Job
---@param replicas integer
---@param graph Graph lowered with
---@param choices Choices
---@return SamplingPrice?
function places.price(job, replicas, graph, choices)
  local wanted, chosen = job_sampling.of(job), choices.sampling
  if not (wanted and chosen) then
    return nil
  end
  local keys = wanted.longest_prompt + wanted.max_new_tokens / 2
  local load = with(choices.capacity, { keys_per_query = keys, idle_tokens = 0, fill = 1 })
  local each = graph:price_sampling(load, job.device)
  local link_s = each.streamed_bytes / job.device.link_bytes_per_s
  local readings = prompts_of(job, replicas) * math.ceil(wanted.group / chosen.places)
  local waves = math.ceil(readings / math.max(1, chosen.places // wanted.group))
  local prefills = math.ceil(readings * wanted.longest_prompt / chosen.prefill_tokens)
  return {
    cache_bytes = each.cache_bytes, waves = waves, streaming_s = wanted.max_new_tokens * link_s,
    seconds = waves * wanted.max_new_tokens * math.max(each.decode_s, link_s)
      + prefills * math.max(each.prefill_s, link_s),
  }
end

return places
