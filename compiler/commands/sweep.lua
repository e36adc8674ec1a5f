-- qlc sweep: a run for each combination of some settings' values, and a table of them with the best first.
local best = require "job.best"
local launching = require "commands.launching"
local list_trials = require "commands.sweeping.trials"
local problem = require "host.problem"
local process = require "native.process"
local read_run = require "review.run"
local run_trials = require "commands.sweeping.queue"
local system = require "native.system"

local RESUMABLE, KILLED = 75, 128
local USUAL_METRICS = { "eval_reward", "reward", "eval_loss", "loss" }

---@class Standing
---@field trial Trial
---@field order integer
---@field state "finished"|"stopped"|"failed"
---@field run? Run
---@field value? number
---@field step? integer

---@param status? integer
---@return "finished"|"stopped"|"failed"
local function state_of(status)
  local stopped = not status or status == RESUMABLE or status > KILLED and process.is_asked_to_stop()
  return status == 0 and "finished" or stopped and "stopped" or "failed"
end

---@param standings Standing[]
---@return string
local function choose_metric(standings)
  local chosen = standings[1].trial.recipe.settings.train.best
  for _, metric in ipairs(chosen and { chosen } or USUAL_METRICS) do
    for _, standing in ipairs(standings) do
      if standing.run and standing.run.series[metric] then
        return metric
      end
    end
  end
  return chosen or "eval_loss"
end

---Only a finished run has an adapter to judge: that of its best step under train.best, else of its last.
---@param trials Trial[]
---@return Standing[] standings best first
---@return string metric
local function rank(trials)
  local standings = {}
  for order, trial in ipairs(trials) do
    local run = trial.status == 0 and read_run(trial.folder) or nil
    standings[order] = { trial = trial, order = order, state = state_of(trial.status), run = run }
  end
  local metric = choose_metric(standings)
  local heading = metric
  for _, standing in ipairs(standings) do
    local run, recipe = standing.run, standing.trial.recipe
    local own = recipe.settings.train.best and metric or best.trusted(recipe, metric)
    local series = run and run.series[own]
    heading = own ~= metric and own or heading
    standing.step = run and (run.best and run.best.step or run.last_step)
    for index, step in ipairs(series and series.steps or {}) do
      standing.value = step == standing.step and series.values[index] or standing.value
    end
  end
  local sign = best.is_least(metric) and 1 or -1
  table.sort(standings, function(a, b)
    local first, second = a.value and sign * a.value or math.huge, b.value and sign * b.value or math.huge
    return first < second or first == second and a.order < b.order
  end)
  return standings, heading
end

---@param trial Trial
---@param metric string
local function warn_if_unlike(trial, metric)
  for _, setting in ipairs(trial.varied) do
    local key = setting:match "^[^=]*"
    local changes_loss = key:find "^loss%f[.\0]" and best.is_least(metric) and not metric:find "nll_loss$"
    if changes_loss or key:find "^loss%.rewards" and metric:find "reward$" then
      local format = "warning: %s changes what %s measures; train.best can rank the runs by another metric"
      return system.notify(format:format(key, metric))
    end
  end
end

---@param standings Standing[]
---@param metric string
---@return string
local function table_of(standings, metric)
  local width = math.max(#metric, #"finished")
  local function row(value, step, folder)
    return ("%s%s  %7s  %s\n"):format((" "):rep(width - #value), value, step, folder)
  end
  local rows = { "\n" .. row(metric, "step", "run") }
  for _, standing in ipairs(standings) do
    local value = standing.value and ("%#.5g"):format(standing.value) or standing.state
    rows[#rows + 1] = row(value, standing.step or "", standing.trial.folder)
  end
  return table.concat(rows)
end

---@type Command
return {
  summary = "train a recipe with each combination of some values, and rank the runs",
  operands = { "RECIPE" },
  flags = {
    { name = "--vary", value = "KEY=A,B,C", repeats = true, help = "try each of these values of a setting" },
    table.unpack(launching.FLAGS),
  },
  run = function(options, recipe_path)
    if not options.vary[1] then
      error(problem.new("sweep needs --vary, as in --vary train.optimizer.lr=1e-4,3e-4", problem.USAGE))
    end
    local trials = list_trials(recipe_path, options)
    run_trials(trials, options)
    local standings, metric = rank(trials)
    system.print(table_of(standings, metric))
    warn_if_unlike(trials[1], metric)
    local status = 0
    for _, standing in ipairs(standings) do
      if standing.state == "stopped" then
        system.notify "the sweep has stopped; run it again to resume"
        return RESUMABLE
      end
      status = standing.state == "failed" and problem.FAILED or status
    end
    return status
  end,
}
