-- The length, schedule and intervals of a run, with epochs and percentages resolved to steps.
local best = require "job.best"
local sampling = require "job.sampling"

---7% of 100 steps is 7 steps, though the product is 7.000000000000001.
---@param steps number
---@return integer
local function round_up(steps)
  return math.ceil(steps * (1 - 1e-12))
end

---@param job Job
---@return table
return function(job)
  local train = job.recipe.settings.train
  local steps_per_epoch = math.ceil(job.data.train.examples / train.global_batch)
  local steps = train.steps or round_up(train.epochs * steps_per_epoch)
  local function in_steps(span)
    return span.steps or span.fraction and round_up(span.fraction * steps)
      or span.epochs and steps_per_epoch or 0
  end
  return {
    steps = steps, global_batch = train.global_batch,
    shuffle = job.data.shuffle, shuffle_seed = train.seed, dropout_seed = train.seed,
    schedule = train.schedule.kind, warmup_steps = in_steps(train.schedule.warmup),
    decay_steps = train.schedule.decay and in_steps(train.schedule.decay), floor = train.schedule.floor,
    learning_rate = train.optimizer.lr, beta1 = train.optimizer.betas[1], beta2 = train.optimizer.betas[2],
    eval_every_steps = in_steps(train.eval_every), save_every_steps = in_steps(train.save_every),
    eval_parts = job.data.eval_parts, sampling = sampling.of(job),
    save_every_s = 60 * (train.save_every.minutes or 0), keep = train.keep,
    best = train.best and train.best:match "^eval_(.*)", patience = train.patience,
    best_is_least = train.best and best.is_least(train.best),
  }
end
