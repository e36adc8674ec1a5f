-- train.best: the metric by which a run's steps, or a sweep's runs, are ranked.
local json = require "native.json"
local losses = require "losses"
local problem = require "host.problem"
local suggest = require "host.suggest"
local system = require "native.system"
local values = require "recipe.values"

local best = {}

---As in transformers.
---@param metric string
---@return boolean whether less is better
function best.is_least(metric)
  return metric:find "loss$" ~= nil
end

---DFT's loss tends to 0 as the targets' probabilities do, so it would put a diverged run first.
---@param recipe Recipe
---@param metric string
---@return string metric the same, or the one to trust in its place
function best.trusted(recipe, metric)
  local misleads = recipe.settings.loss.variant == "dft" and (metric == "loss" or metric == "eval_loss")
  return misleads and metric:gsub("loss", "nll_loss") or metric
end

---@param settings table the recipe's loss
---@return string[] names of those that its judge gives for a group with every reward
local function judged_metrics(settings)
  local loss, answers, rewards = losses.find(settings), {}, {}
  if not loss.judge then
    return {}
  end
  for _, reward in ipairs(settings.rewards) do
    rewards[reward.name] = 0
  end
  for member = 1, loss.sampling.group do
    answers[member] = { ids = {}, cut_off = false, rewards = rewards }
  end
  return json.keys(select(2, loss.judge(answers, settings)))
end

---Refuses a metric that no evaluation will give.
---@param job Job
---@param training table the manifest's
---@param programs Graph[]
function best.check(job, training, programs)
  local wanted, place = job.recipe.settings.train.best, job.recipe.where "train.best"
  if not wanted then
    return
  elseif job.data.eval.examples == 0 then
    problem.raise(place, "train.best needs evaluation rows; set data.holdout or data.eval")
  end
  local names = {}
  for index, name in ipairs(programs[1]:evaluated()) do
    names[index] = "eval_" .. name
  end
  for _, name in ipairs(judged_metrics(job.recipe.settings.loss)) do
    names[#names + 1] = "eval_" .. name
  end
  for _, part in ipairs(job.data.eval_parts or {}) do
    names[#names + 1] = "eval_" .. part.metric
  end
  if not values.is_listed(wanted, names) then
    local hint = suggest.hint(wanted:find "^eval_" and wanted or "eval_" .. wanted, names)
    local format = "train.best: expected one of %s, found '%s'%s"
    problem.raise(place, format, table.concat(names, ", "), wanted, hint)
  elseif best.trusted(job.recipe, wanted) ~= wanted then
    system.notify(place .. ": warning: DFT's eval_loss also falls as a model gets worse; take eval_nll_loss")
  elseif job.recipe.settings.loss.rewards and best.is_least(wanted) then
    system.notify(place .. ": warning: this loss stays near 0 however good the answers are; take eval_reward")
  elseif training.eval_every_steps >= training.steps then
    system.notify(place .. ": warning: train.best can choose only the last step; lower train.eval_every")
  end
end

return best
