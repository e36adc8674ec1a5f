-- How many answers a training step samples at once. Their cache is planned for the worst case, in which each
-- runs to its limit, and takes the bytes that the step's activations leave between steps.
local job_sampling = require "job.sampling"
local with = require "host.with"

local places = {}

local MOST_PLACES = 256 -- more rows than these no longer hide behind the reading of the weights
local LATER_LEVELS = 4 -- that are tried, evenly spaced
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

---@param job Job
---@param capacity Counts
---@return integer?
local function pinned_places(job, capacity)
  local pinned = job.recipe.settings.execution.places
  return pinned and math.min(pinned, capacity.tokens)
end

---The search plans with these, so that they fit if anything does.
---@param job Job
---@param capacity Counts
---@return SamplingChoices?
function places.fewest(job, capacity)
  local wanted, count = job_sampling.of(job), pinned_places(job, capacity) or 1
  return wanted and choices_for(wanted, count, math.min(capacity.tokens, LEAST_PREFILL_TOKENS))
end

---Whole groups in equal waves, and then equal parts of one group.
---@param job Job
---@param replicas integer
---@param capacity Counts
---@return SamplingChoices[] options from the most places to the fewest
local function options_of(job, replicas, capacity)
  local wanted, prompts, options = assert(job_sampling.of(job)), prompts_of(job, replicas), {}
  local most, pinned = math.min(MOST_PLACES, capacity.tokens), pinned_places(job, capacity)
  local prefill_tokens = math.min(capacity.tokens, PREFILL_TOKENS[job.device.backend])
  if pinned then
    return { choices_for(wanted, pinned, prefill_tokens) }
  end
  for waves = 1, prompts + wanted.group - 1 do
    local count = waves <= prompts and math.ceil(prompts / waves) * wanted.group
      or math.ceil(wanted.group / (waves - prompts + 1))
    if count <= most then
      options[#options + 1], most = choices_for(wanted, count, prefill_tokens), count - 1
    end
  end
  return options
end

---@alias Lowering fun(level: integer, sampling: SamplingChoices, placed: boolean?): Candidate

---@param options SamplingChoices[]
---@param level integer
---@param lower Lowering
---@return integer? index of the first whose trial fits
---@return number step_s
local function first_fitting(options, level, lower)
  local low, high, step_s = 1, #options + 1, math.huge
  while low < high do
    local middle = low == 1 and 1 or (low + high) // 2
    local trial = lower(level, options[middle])
    trial.graph:release()
    if trial.fits then
      high, step_s = middle, trial.step_s
    else
      low = middle + 1
    end
  end
  return options[low] and low, step_s
end

---Gives a plan as many places as fit. Later levels keep less on a GPU, and so may repay their time in places.
---@param job Job
---@param replicas integer
---@param fewest Candidate one that fits
---@param lower Lowering
---@return Candidate
function places.widen(job, replicas, fewest, lower)
  if not fewest.sampling then
    return fewest
  end
  local options, level = options_of(job, replicas, fewest.choices.capacity), fewest.level
  local index, least_s = first_fitting(options, level, lower)
  for part = 1, index ~= 1 and fewest.choices.gpu and LATER_LEVELS or 0 do
    local later = fewest.level + math.ceil((#fewest.levels - fewest.level) * part / LATER_LEVELS)
    if fewest.levels[later].step_s < least_s then
      local other, step_s = first_fitting(options, later, lower)
      if step_s < least_s then
        level, index, least_s = later, other, step_s
      end
    end
  end
  for _, option in ipairs { table.unpack(options, index or #options + 1) } do
    local placed = lower(level, option, true)
    local unused = placed.fits and fewest or placed
    if unused.graph then -- a remembered trial has none
      unused.graph:release()
    end
    if placed.fits then
      return placed
    end
  end
  return fewest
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
