-- A job's two fingerprints. Checkpoints store the learning one, so it must stay the same across releases.
local code_hash = require "models.code_hash"
local json = require "native.json"
local system = require "native.system"
local training_of = require "job.training"
local with = require "host.with"

local fingerprints = {}

-- A setting that holds its value here is left out. A new setting is listed with the value that gives the old
-- behaviour, and no entry ever changes, even if the recipe's default does.
local LEFT_OUT = {
  adapters = { trainable = true, saved = false, dropout = 0 },
  loss = { variant = "nll", router_loss = 0 },
  optimizer = { weight_decay = 0, bits = 32, b_ratio = 1 },
  schedule = { warmup = 0, floor = 0 },
  choices = { layout = { context = 1, expert = 1 } },
}

---A copy with no key order, in which 1.0 is 1.
---@param value any
---@param left_out? table for a list, it applies to each item
---@return any
local function canonical(value, left_out)
  if type(value) ~= "table" then
    return math.type(value) == "float" and math.tointeger(value) or value
  end
  local copy, is_list = {}, json.is_array(value)
  for key, item in pairs(value) do
    local below = is_list and left_out or (type(left_out) == "table" and left_out or {})[key]
    if item ~= below then
      copy[key] = canonical(item, below)
    end
  end
  return copy
end

---@param value any
---@return any copy without the settings that are left out
function fingerprints.canonical(value)
  return canonical(value, LEFT_OUT)
end

---@param loss table its settings
---@return table settings without those of a sampling that never happens
function fingerprints.without_idle(loss)
  local sampler = { on_policy = false, temperature = false, max_new_tokens = false }
  return loss.on_policy == 0 and with(loss, sampler) or loss
end

---@param model Model
---@param settings table its own
---@return table
local function identity_of(model, settings)
  return { config = model.config.effective, commit = model.source.commit, weights = settings.weights }
end

---Takes what settings resolve to wherever they have several spellings. The tokens stand for the data's
---settings, the chat template and the loss's `on`.
---@param job Job
---@return table
local function learning_of(job)
  local settings, model, training = job.recipe.settings, job.model, training_of(job)
  local train, teacher = settings.train, model.teacher
  return {
    model = identity_of(model, settings.model),
    quant = model.quantized or settings.quant,
    adapters = job.adapters,
    loss = with(fingerprints.without_idle(settings.loss), {
      on = false, teacher = teacher and identity_of(teacher, settings.loss.teacher),
      teacher_quant = teacher and teacher.quantized,
    }),
    tokens = job.data.hash,
    batch = { examples = train.global_batch, steps = training.steps, shuffle = training.shuffle },
    optimizer = with(train.optimizer, { clip = train.clip }),
    schedule = with(train.schedule, { warmup = training.warmup_steps, decay = training.decay_steps }),
    best = train.best
      and { metric = train.best, every = training.eval_every_steps, patience = train.patience },
    seed = train.seed,
    stops = training.sampling and training.sampling.stops,
  }
end

---@param job Job
---@param spelling table<string, any> values of its config to take in place of its own
---@return string
local function learning_hash(job, spelling)
  local learning, adapters = learning_of(job), {}
  learning.model.config = with(learning.model.config, spelling)
  for index, adapter in ipairs(job.adapters) do
    local earlier = next(spelling) and job.earlier[adapter.name]
    adapters[index] = earlier and with(adapter, { hash = learning_hash(earlier, spelling) }) or adapter
  end
  learning.adapters = adapters
  return system.hash(json.encode(canonical(learning, LEFT_OUT)))
end

---@param job Job
---@return string
function fingerprints.learning(job)
  return learning_hash(job, {})
end

---Equal for jobs that differ only in their length and patience, so that one may extend another's run. Spans
---count as written, since a share follows the length.
---@param job Job
---@return string
function fingerprints.any_length(job)
  local learning, train = learning_of(job), job.recipe.settings.train
  learning.batch.steps, learning.schedule = nil, train.schedule
  learning.best = train.best and { metric = train.best, every = train.eval_every }
  return system.hash(json.encode(canonical(learning, LEFT_OUT)))
end

---Other learning fingerprints of the same job: with its family's file as it was once hashed, and from before
---its weights were saved in fp32, for the digests tell whether their values are the same.
---@param job Job
---@return string[]?
function fingerprints.equivalents(job)
  local model, hashes = job.model, {}
  for _, hash in ipairs(model.file and code_hash.stored(model.file.text) or {}) do
    hashes[#hashes + 1] = learning_hash(job, { architecture = hash })
  end
  for _, dtype in ipairs((model.config.effective.dtype or model.random) and {} or { "bf16", "f16" }) do
    hashes[#hashes + 1] = learning_hash(job, { dtype = dtype })
  end
  return hashes[1] and hashes
end

---@param job Job
---@param choices table
---@return { learning: string, execution: string }
function fingerprints.of(job, choices)
  local device = job.device
  local execution = {
    device = device.name, precision = device.precision, capacity_bytes = device.capacity_bytes,
    host_memory = job.recipe.settings.hardware.host_memory, choices = choices,
  }
  local hash = system.hash(json.encode(canonical(execution, LEFT_OUT)))
  return { learning = fingerprints.learning(job), execution = hash }
end

return fingerprints
