-- For a job that does not fit: up to three kinds of change to the recipe, each planned and seen to fit.
local arrange = require "planner.arrange"
local catalogue = require "hardware.catalogue"
local jobs = require "job"
local json = require "native.json"
local problem = require "host.problem"
local recipes = require "recipe"
local summaries = require "data.summary"

local advice = {}

local MOST_REMEDIES, MOST_LENGTHS, MIB = 3, 3, 1 << 20
local LEAST_LENGTH, LEAST_RANK = 64, 4

---@class Advice
---@field set string[] each as --set takes it
---@field changes_learning boolean
---@field total_bytes integer the least that the changed job needs
---@field cut_rows? integer that a new max_length truncates, splits or drops

---The data as it would be cut to `length`, without tokenizing it again.
---@param data Summary
---@param length integer
---@return Summary
local function shortened(data, length)
  local function cut(split)
    local lengths, tokens = {}, 0
    for index, each in ipairs(split.lengths) do
      lengths[index] = math.min(each, length)
      tokens = tokens + lengths[index]
    end
    local targets = math.min(split.targets, tokens)
    return { examples = split.examples, tokens = tokens, targets = targets, lengths = lengths }
  end
  local changes = { train = cut(data.train), eval = cut(data.eval), sample = {} }
  changes.longest = math.min(data.longest, length)
  return setmetatable(changes, { __index = data })
end

---@alias Least { fits: boolean, total_bytes: integer, cut_rows: integer? }

---@param job Job
---@param smallest Arrangement
---@param assignments string[]
---@param rereads_data? boolean
---@return Least
local function plan_changed(job, smallest, assignments, rereads_data)
  local overrides = table.move(job.recipe.overrides, 1, #job.recipe.overrides, 1, {})
  table.move(assignments, 1, #assignments, #overrides + 1, overrides)
  local changed = jobs.open(recipes.load(job.recipe.file, overrides, job.recipe.text), job.model)
  local data, before = changed.recipe.settings.data, job.recipe.settings.data
  local length = data.max_length or data.length
  if rereads_data then
    jobs.estimate_data(changed)
  else
    changed.data = length ~= (before.max_length or before.length) and shortened(job.data, length) or job.data
  end
  local least = arrange.smallest(changed, smallest)
  local has_rows = rereads_data and data.kind ~= "synthetic" and not changed.data_is_assumed
  return {
    fits = least.fits, total_bytes = least.total_bytes,
    cut_rows = has_rows and summaries.cut_rows(changed.data) or nil,
  }
end

---@param bytes integer
---@return string
local function size_setting(bytes)
  return math.ceil(bytes / MIB) .. "MiB"
end

---@param key string
---@param value integer
---@param least integer
---@return string[][]
local function halvings(key, value, least)
  local tries = {}
  while value // 2 >= least do
    value = value // 2
    tries[#tries + 1] = { key .. "=" .. value }
  end
  return tries
end

---@alias Remedy fun(job: Job, smallest: Arrangement): string[][] changes to try, the mildest first

---@type Remedy
local function unpin(job)
  local execution = job.recipe.settings.execution
  return (#json.keys(execution) > 1 or not execution.fuse) and { { "execution=nil" } } or {}
end

---@type Remedy
local function raise_caps(job, smallest)
  local hardware, tries = job.recipe.settings.hardware, {}
  if hardware.memory and smallest.total_bytes > hardware.memory then
    tries[1] = { "hardware.memory=" .. size_setting(smallest.total_bytes) }
  end
  return tries
end

---@type Remedy
local function free_the_host(job)
  return job.recipe.settings.hardware.host_memory and { { "hardware.host_memory=nil" } } or {}
end

---@type Remedy
local function larger_gpu(job, smallest)
  local hardware, needed = job.recipe.settings.hardware, smallest.total_bytes - job.device.reserve_bytes
  local best
  for _, entry in ipairs(catalogue.entries) do
    local enough = (entry.memory_mib - entry.reserve_mib) * MIB >= needed and entry.name ~= job.device.name
      and entry.capability >= (job.device.least_capability or math.huge)
    if enough and (not best or entry.memory_mib < best.memory_mib) then
      best = entry
    end
  end
  -- Under a cap that the card itself could lift, raise_caps has said all there is to say.
  if not best or smallest.total_bytes <= job.device.card_bytes then
    return {}
  elseif hardware.kind == "local" then
    return { { ('hardware=gpus{"%s"}'):format(best.name) } }
  end
  return { { "hardware.gpu=" .. best.name, hardware.memory and "hardware.memory=nil" } }
end

---@type Remedy
local function quantize(job)
  local settings, teacher, tries = job.recipe.settings, job.model.teacher, {}
  if teacher and not teacher.quantized and not settings.loss.teacher_quant.double_quant then
    tries[1] = { "loss.teacher_quant=nf4{}" }
  end
  if not job.model.quantized and not settings.quant.double_quant then
    tries[#tries + 1] = { "quant=nf4{}", tries[1] and tries[1][1] }
  end
  return tries
end

---@type Remedy
local function shorten(job)
  local data, longest = job.recipe.settings.data, job.data.longest
  if data.kind == "synthetic" then
    local shortest = math.max(LEAST_LENGTH, data.prompt_length + 1, data.shared_length)
    return halvings("data.length", longest, shortest)
  end
  local round = LEAST_LENGTH
  while round < longest do
    round = 2 * round
  end
  local least = math.max(LEAST_LENGTH, (data.max_prompt_length or 0) + 1)
  return data.overlong == "error" and {} or halvings("data.max_length", round, least)
end

---@type Remedy
local function lower_rank(job)
  local adapter = job.recipe.settings.adapters[#job.adapters]
  local is_saved = adapter.from or adapter.result
  return is_saved and {} or halvings("adapters." .. adapter.name .. ".rank", adapter.rank, LEAST_RANK)
end

local REMEDIES = {
  { tries = unpin },
  { tries = raise_caps },
  { tries = free_the_host },
  { tries = quantize, changes_learning = true },
  { tries = shorten, changes_learning = true, changes_data = true },
  { tries = lower_rank, changes_learning = true },
  { tries = larger_gpu },
}

---@param job Job
---@param smallest Arrangement
---@param assignments string[]
---@param rereads_data? boolean
---@return Least? fitting
local function attempt(job, smallest, assignments, rereads_data)
  local ok, result = pcall(plan_changed, job, smallest, assignments, rereads_data)
  if not ok and not problem.is(result) then
    error(result, 0)
  end
  return ok and result.fits and result or nil
end

---Bisects, since if one change of a list fits, the more drastic ones do.
---@param job Job
---@param smallest Arrangement
---@param tries string[][]
---@return integer? mildest the position of the first that fits
---@return Least?
local function mildest_fit(job, smallest, tries)
  local low, high, found = 1, #tries, #tries > 0 and attempt(job, smallest, tries[#tries]) or nil
  while found and low < high do
    local middle = (low + high) // 2
    local candidate = attempt(job, smallest, tries[middle])
    if candidate then
      high, found = middle, candidate
    else
      low = middle + 1
    end
  end
  return found and high, found
end

---Cut short, rows may be left with only their prompts, so the data is read again for each length.
---@param job Job
---@param smallest Arrangement
---@param tries string[][] lengths, from the first that seems to fit
---@param offer fun(assignments: string[], least: Least)
local function offer_lengths(job, smallest, tries, offer)
  local data = job.recipe.settings.data
  local wanted = (data.max_length or data.length or job.data_is_assumed) and 1 or MOST_LENGTHS
  for position = 1, math.min(#tries, wanted + 1) do -- a pair is up to twice as long as it seemed
    local least = wanted > 0 and attempt(job, smallest, tries[position], true)
    if least then
      wanted = wanted - 1
      offer(tries[position], least)
    end
  end
end

---@param job Job
---@param smallest Arrangement which does not fit
---@return Advice[]
function advice.find(job, smallest)
  local found, remedies, data = {}, 0, job.recipe.settings.data
  for _, remedy in ipairs(REMEDIES) do
    local function offer(assignments, least)
      found[#found + 1] = {
        set = assignments, changes_learning = remedy.changes_learning or false,
        total_bytes = least.total_bytes, cut_rows = least.cut_rows,
      }
    end
    local is_owed = remedy.changes_data and not (data.max_length or data.length) -- the data chose the length
    local tries = (remedies < MOST_REMEDIES or is_owed) and remedy.tries(job, smallest) or {}
    local offered, mildest, least = #found, mildest_fit(job, smallest, tries)
    if mildest and remedy.changes_data then
      offer_lengths(job, smallest, table.move(tries, mildest, #tries, 1, {}), offer)
    elseif mildest then
      offer(tries[mildest], least)
    end
    remedies = remedies + (#found > offered and 1 or 0)
  end
  return found
end

return advice
