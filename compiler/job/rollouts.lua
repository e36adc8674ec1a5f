-- What a step trains, which for a loss that samples is not the stored examples but their answers. The planner
-- takes every answer to be as long as it may.
local files = require "native.files"
local losses = require "losses"
local problem = require "host.problem"

local rollouts = {}

local TOKEN_BYTES = 4
local MOST_BATCH_TOKENS = 1 << 28
local SAMPLED_STEPS = 4 -- that the planner packs, if they have no more tokens than that together
local HOST_TOKEN_BYTES = 32 -- in qlrun's four growing lists
-- The judge's process, what its tokenizer takes for each byte of the file, and a request as text and objects.
local JUDGE_BYTES, TOKENIZER_FACTOR, JUDGED_TOKEN_BYTES = 16 << 20, 16, 96

---@class Workload
---@field train SplitSummary
---@field eval SplitSummary
---@field longest integer
---@field sample? SampledExample[][]
---@field global_batch integer
---@field host_bytes integer for the examples that the largest batch makes

---@type table<Job, Workload>
local known = setmetatable({}, { __mode = "k" })

---@param sampling LossSampling
---@param length integer of a stored example
---@param prompt? integer
---@return integer? prompt nil if the stored example may be trained, and is the longer
local function sampled_prompt(sampling, length, prompt)
  prompt = math.min(prompt or length, length)
  return ((sampling.share or 1) == 1 or prompt + sampling.max_new_tokens > length) and prompt or nil
end

---@param split SplitSummary
---@param sampling LossSampling
---@return SplitSummary
---@return integer longest
local function answered(split, sampling)
  local made, longest = { examples = 0, tokens = 0, targets = 0, lengths = {} }, 0
  for index, stored in ipairs(split.lengths) do
    local own = (split.prompts or {})[index]
    local prompt = sampled_prompt(sampling, stored, own)
    local length = prompt and prompt + sampling.max_new_tokens or stored
    for _ = 1, sampling.group do
      made.examples, made.tokens = made.examples + 1, made.tokens + length
      made.lengths[made.examples], made.targets = length, made.targets + length - (prompt or own)
    end
    longest = math.max(longest, length)
  end
  return made, longest
end

---@param number integer
---@param count integer
---@return string ids that begin unlike any other number's
local function filler(number, count)
  return ("<i4"):pack(-number):rep(count)
end

---@param job Job
---@param most integer
---@return SampledExample[][] steps made up if the data is not here
local function stored_steps(job, most)
  local steps, step = job.data.sample or {}, {}
  local examples = math.min(job.data.train.examples, job.recipe.settings.train.global_batch)
  for number = 1, steps[1] and 0 or examples do
    step[number] = { ids = filler(number, job.data.train.lengths[number]), targets = 0 }
  end
  return steps[1] and table.move(steps, 1, most, 1, {}) or { step }
end

---@param stored SampledExample[]
---@param sampling LossSampling
---@return SampledExample[]
local function answered_step(stored, sampling)
  local step = {}
  for _, example in ipairs(stored) do
    local prompt = sampled_prompt(sampling, #example.ids // TOKEN_BYTES, example.prompt)
    for _ = 1, sampling.group do
      local answer = filler(#step + 1, sampling.max_new_tokens)
      step[#step + 1] = prompt
          and { ids = example.ids:sub(1, prompt * TOKEN_BYTES) .. answer, targets = sampling.max_new_tokens }
        or example
    end
  end
  return step
end

---@param job Job
---@param tokens integer of its largest batch
---@return integer
local function judge_bytes(job, tokens)
  local tokenizer = not job.data_is_assumed and job.model.source:file "tokenizer.json"
  local file_bytes = tokenizer and files.status(tokenizer) or 0
  return JUDGE_BYTES + TOKENIZER_FACTOR * file_bytes + JUDGED_TOKEN_BYTES * tokens
end

---@param job Job
---@param sampling LossSampling
---@param prompts integer
---@param what string
---@return number tokens
local function check_batch(job, sampling, prompts, what)
  local tokens = (prompts + 0.0) * sampling.group * (job.data.longest + sampling.max_new_tokens)
  if tokens > MOST_BATCH_TOKENS then
    local format = "%s of %d prompts may have %.0f tokens with its answers, past the limit of %d"
    problem.raise(job.recipe.where "loss", format, what, prompts, tokens, MOST_BATCH_TOKENS)
  end
  return tokens
end

---@param job Job
---@return Workload
local function work_out(job)
  local data, batch = job.data, job.recipe.settings.train.global_batch
  local loss = losses.find(job.recipe.settings.loss)
  local sampling = loss.sampling
  if not sampling then
    return {
      train = data.train, eval = data.eval, longest = data.longest, sample = data.sample,
      global_batch = batch, host_bytes = 0,
    }
  end
  local step_tokens = check_batch(job, sampling, math.min(batch, data.train.examples), "a step")
  check_batch(job, sampling, loss.judge and data.eval.examples or 0, "an evaluation")
  local train, longest = answered(data.train, sampling)
  local eval = loss.judge and answered(data.eval, sampling) or data.eval
  local longest_held_out = 0
  for _, length in ipairs(eval.lengths) do
    longest_held_out = math.max(longest_held_out, length)
  end
  local sample = {}
  for index, step in ipairs(stored_steps(job, math.min(SAMPLED_STEPS, MOST_BATCH_TOKENS // step_tokens))) do
    sample[index] = answered_step(step, sampling)
  end
  local most_tokens = math.max(eval.tokens, math.min(train.tokens, batch * sampling.group * longest))
  return {
    train = train, eval = eval, longest = math.max(longest, longest_held_out), sample = sample,
    global_batch = batch * sampling.group,
    host_bytes = most_tokens * HOST_TOKEN_BYTES + judge_bytes(job, most_tokens),
  }
end

---@param job Job
---@return Workload
function rollouts.workload(job)
  known[job] = known[job] or work_out(job)
  return known[job]
end

---@param job Job
---@return integer targets the most that a step or an evaluation samples
function rollouts.most_targets(job)
  local sampling = losses.find(job.recipe.settings.loss).sampling
  if not sampling or job.data.train.examples == 0 then -- a job that only runs forward has none
    return 0
  end
  local workload = rollouts.workload(job)
  local examples = math.max(workload.eval.examples, math.min(workload.train.examples, workload.global_batch))
  return examples * sampling.max_new_tokens
end

---What qlrun and its judge need, beside the generator's settings.
---@param job Job
---@return table? described for the manifest
function rollouts.describe(job)
  local settings, has_function = job.recipe.settings.loss, false
  local loss = losses.find(settings)
  for _, reward in ipairs(settings.rewards or {}) do
    has_function = has_function or reward.score ~= nil
  end
  return loss.sampling and {
    share = loss.sampling.share or 1, held_out = loss.judge ~= nil, rewards = settings.rewards or {},
    columns = job.data.note_columns,
    code = has_function and job.recipe.code or nil,
    has_tokenizer = not job.data_is_assumed and job.model.source:file "tokenizer.json" ~= nil,
  }
end

return rollouts
