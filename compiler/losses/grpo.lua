-- GRPO: the model answers each prompt several times, and moves towards the answers that score above their
-- group's mean. Each answer is trained once, so its probability ratio is 1 and nothing is clipped.
local statistics = require "losses.statistics"

local STEADYING = 1e-4 -- added to a deviation, as in TRL

---@class GrpoSettings
---@field rewards { name: string, weight: number, score: string? }[]
---@field group integer
---@field max_new_tokens integer
---@field temperature number
---@field beta number
---@field variant "dapo"|"grpo"|"dr_grpo"
---@field scale "group"|"batch"|"none"
---@field mask_truncated boolean

-- ---- On the host: from rewards to advantages

---@param answer JudgedAnswer
---@param settings GrpoSettings
---@return number? total nil if no reward applies
local function total_of(answer, settings)
  local total
  for _, reward in ipairs(settings.rewards) do
    local value = answer.rewards[reward.name]
    total = value and (total or 0.0) + reward.weight * value or total
  end
  return total
end

---@param answers JudgedAnswer[]
---@param settings GrpoSettings
---@return table<string, number>
local function describe(answers, settings)
  local metrics, cut_off = {}, 0
  for _, reward in ipairs(settings.rewards) do
    local own = statistics.of(answers, function(answer) return answer.rewards[reward.name] end)
    metrics[("rewards/%s/mean"):format(reward.name)] = own.mean
    metrics[("rewards/%s/std"):format(reward.name)] = own.deviation
  end
  local all = statistics.of(answers, function(answer) return #answer.ids end)
  local ended = statistics.of(answers, function(answer) return not answer.cut_off and #answer.ids or nil end)
  for _, key in ipairs { "mean", "min", "max" } do
    metrics[("completions/%s_length"):format(key)] = all[key]
    metrics[("completions/%s_terminated_length"):format(key)] = ended[key] or 0
  end
  for _, answer in ipairs(answers) do
    cut_off = cut_off + (answer.cut_off and 1 or 0)
  end
  metrics["completions/clipped_ratio"] = cut_off / #answers
  return metrics
end

---@param answers JudgedAnswer[]
---@param settings GrpoSettings
---@return Verdict[]
---@return table<string, number> metrics
local function judge(answers, settings)
  local function total(answer)
    return total_of(answer, settings)
  end
  local batch, verdicts, alike = statistics.of(answers, total), {}, 0
  for first = 1, #answers, settings.group do
    local members = table.move(answers, first, first + settings.group - 1, 1, {})
    local group = statistics.of(members, total)
    local deviation = (settings.scale == "batch" and batch or group).deviation
    local divisor = settings.scale == "none" and 1 or (deviation or 0) + STEADYING
    for _, answer in ipairs(members) do
      local advantage = total(answer) and (total(answer) - group.mean) / divisor or 0.0
      local untrained = settings.mask_truncated and answer.cut_off
      verdicts[#verdicts + 1] = { advantage = advantage, untrained = untrained }
    end
    alike = alike + (deviation == 0 and #members or 0)
  end
  local metrics = describe(answers, settings)
  metrics.reward, metrics.reward_std = batch.mean, batch.deviation
  metrics.frac_reward_zero_std = alike / #answers
  return verdicts, metrics
end

-- ---- On the device

---@param g Builder
---@param count Value
---@return Value count or 1 in place of 0, for where every token is masked
local function at_least_one(g, count)
  local one = g:constant(1, count)
  return g:add(one, g:curve("relu", g:sub(count, one)))
end

---Each turns the answers' sums over their tokens into this micro-batch's part of the loss.
---@type table<string, fun(g: Builder, sums: Value, lengths: Value, settings: GrpoSettings): Value>
local VARIANTS = {}

function VARIANTS.dapo(g, sums)
  return g:div(g:sum(sums), at_least_one(g, g:step_count "targets"))
end

function VARIANTS.grpo(g, sums, lengths)
  return g:div(g:sum(g:div(sums, at_least_one(g, lengths))), g:step_count "examples")
end

function VARIANTS.dr_grpo(g, sums, _, settings)
  return g:scale(g:div(g:sum(sums), g:step_count "examples"), 1 / settings.max_new_tokens)
end

---@param g Builder
---@param inputs LossInputs
---@param settings GrpoSettings
local function build(g, inputs, settings)
  local logprobs, traits = g:logprobs(inputs.hidden, inputs.head, true, settings.temperature)
  local advantages = g:field { name = "advantage", dtype = "f32", count = "examples", columns = 1 }
  local ones = g:constant(1, logprobs)
  local ratios = g:curve("exp", g:sub(logprobs, g:detach(logprobs)))
  local sums, kl = g:scale(g:mul(g:group_sum(ratios, 0), advantages), -1), nil
  if settings.beta > 0 then
    local shortfall = g:sub(g:reference(logprobs), logprobs)
    kl = g:sub(g:sub(g:curve("exp", shortfall), ones), shortfall)
    sums = g:add(sums, g:scale(g:group_sum(kl, 0), settings.beta))
  end
  g:output("loss", VARIANTS[settings.variant](g, sums, g:group_sum(ones, 0), settings))

  local function report_mean(name, x)
    g:output(name, g:sum(x), g:sum(ones))
  end
  if kl then
    report_mean("kl", kl)
  end
  report_mean("entropy", traits.entropy)
  local sampled = g:field { name = "sampled_logprob", dtype = "f32", count = "targets", columns = 1 }
  local gap = g:add(g:curve("relu", g:sub(logprobs, sampled)), g:curve("relu", g:sub(sampled, logprobs)))
  report_mean("sampling/sampling_logp_difference/mean", gap)
end

---@param settings GrpoSettings
---@return Loss
return function(settings)
  return {
    segments = { { group = 0 } },
    sampling = {
      group = settings.group, max_new_tokens = settings.max_new_tokens, temperature = settings.temperature,
    },
    judge = judge, build = build,
  }
end
