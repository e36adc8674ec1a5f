-- Opens a subject's trained model, and refuses adapters that were trained for another.
local definition = require "job.definition"
local files = require "native.files"
local flat = require "host.flat"
local forward = require "serve.forward"
local jobs = require "job"
local models = require "models"
local problem = require "host.problem"
local provenance = require "serve.provenance"
local system = require "native.system"
local teachers = require "job.teachers"
local tensor_names = require "models.tensor_names"
local tokenizer_files = require "job.tokenizer_files"
local with = require "host.with"

---The weights' values are checked apart, so their type may change.
---@param planned table the manifest's model
---@param config Config
local function require_plans_config(planned, config)
  local function shaping(effective)
    return with(effective, { dtype = false, architecture = false })
  end
  if not flat.equal(shaping(config.effective), shaping(planned.effective_config)) then
    problem.raise(config.path, "it has changed since the plan was compiled; compile it again")
  end
end

---@param subject Subject
---@param model Model
local function check_settings(subject, model)
  local manifest = subject.manifest
  for _, origin in ipairs(subject.origins) do
    local settings = not manifest and definition.of(subject.recipe, model) or manifest and manifest.learning
    local recorded = origin.stamp.settings or {}
    local is_original = subject.unquantizes and recorded.quant == "stored"
    settings = settings
      and tokenizer_files.current(settings, recorded, subject.recipe, not is_original and model.source or nil)
    if is_original and settings then
      settings = with(settings, { quant = "stored", ["quant.double_quant"] = false })
    end
    provenance.check_settings(origin, settings, manifest and manifest.fingerprints.learning)
  end
end

---Whether the recipe's adapters have the shapes of the trained ones, and the saved ones that those had.
---@param subject Subject
---@param job Job
---@param origin Origin
local function check_adapters(subject, job, origin)
  local recipe, scales = subject.recipe, definition.scales(job.adapters)
  for index, adapter in ipairs(recipe.settings.adapters) do
    local function is_set(key)
      return not (adapter.from or adapter.result) or recipe.given("adapters." .. adapter.name .. "." .. key)
    end
    if adapter.name == origin.name then
      provenance.check_shapes(origin, job.loras[index], {
        rank = is_set "rank" and adapter.rank or nil,
        targets = is_set "targets" and definition.selected(recipe, job.model, adapter) or nil,
      })
    end
    local saved = adapter.from or not adapter.trainable and job.loras[index].folder
    if saved and not subject.given[adapter.name] then
      provenance.check_saved(origin, adapter.name, saved, scales[adapter.name])
    end
  end
end

---A stamp without digests has one sample of all that its run loaded, saved adapters included. Without
---those, it cannot be checked.
---@param subject Subject
---@param job Job
---@param origin Origin
local function check_sample(subject, job, origin)
  for _, adapter in ipairs(subject.recipe.settings.adapters) do
    if subject.given[adapter.name] and (adapter.from or adapter.result)
      or adapter.from and not files.is_folder(adapter.from) then
      return
    end
  end
  local start = jobs.open(subject.start, job.model)
  for _, lora in ipairs(start.loras) do
    if lora.folder and not files.is_folder(lora.folder) then
      return
    end
  end
  local session <close> = forward.open(start)
  local graph = forward.derive(start, { kind = "sft" }, 0)
  provenance.check_sample(origin, session, forward.lower(start, graph, { capacity = forward.NO_ROWS }))
end

---@param subject Subject
---@param job Job
---@param weights "loads"|"reads"|"if here"
local function check_weights(subject, job, weights)
  local origin = subject.origins[1]
  if not origin or job.model.random or weights == "if here" and not tensor_names.read(job.model)
    or subject.unquantizes and (origin.stamp.settings or { quant = "stored" }).quant == "stored" then
    return
  elseif not origin.stamp.digests then
    check_sample(subject, job, origin)
  elseif weights == "loads" then
    job.origin = origin
  else
    local session <close> = forward.open(job)
    provenance.check_digests(origin, session, true)
  end
end

---@param subject Subject
---@param weights? "reads"|"if here" checks the weights now, and not as forward.load loads them
---@param with_teacher? boolean
---@return Job
return function(subject, weights, with_teacher)
  local model = models.open(subject.trained)
  if subject.manifest then
    require_plans_config(subject.manifest.model, model.config)
  end
  check_settings(subject, model)
  local job = jobs.open(subject.trained, model)
  if with_teacher then
    teachers.open(job)
  end
  if subject.manifest and model.teacher then
    require_plans_config(subject.manifest.teacher, model.teacher.config)
  end
  for _, origin in ipairs(subject.origins) do
    check_adapters(subject, job, origin)
  end
  check_weights(subject, job, weights or "loads")
  if model.random then
    system.notify "the weights are random, so the result is of no use"
  end
  return job
end
