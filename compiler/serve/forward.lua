-- Compiles a job's forward pass alone for one device of this machine, in the fastest form that fits there.
local candidates = require "planner.candidates"
local files = require "native.files"
local flags = require "serve.flags"
local jobs = require "job"
local machine = require "hardware.machine"
local problem = require "host.problem"
local provenance = require "serve.provenance"
local search = require "planner.search"
local sessions = require "native.session"
local summaries = require "plan.summary"
local unread = require "models.unread"
local with = require "host.with"

local forward = { DIVERGED = "the adapter has diverged, or needs a wider --precision" }

forward.NO_ROWS = { tokens = 1, targets = 1, segments = 1, examples = 1 }

local PRECISION = require("stdlib").constructors.recipe.fields.precision
local MIB = 1 << 20
local MARGIN_BYTES = 256 * MIB -- for the tokenizer, and the kernels that CUDA loads on first use
local UNPACKED_SHARE = 0.75 -- of the free memory; speed alone is no reason to take all of it

---@type Flag[]
forward.FLAGS = {
  { name = "--device", value = "cpu|gpu", help = "where to run (this machine's GPU, if it has one)" },
  { name = "--precision", value = "TYPE", help = "compute in this, such as fp32, and not the recipe's" },
  { name = "--memory", value = "SIZE", help = "take at most this much of the device's memory" },
  { name = "--tokens", value = "FILE", help = "read a plan's tokens from here instead of PLAN.tokens" },
}

---The recipe's settings that give way to this machine's.
---@param options table<string, any>
---@return table
function forward.overrides(options)
  local device = flags.read(options, "device", { kind = "word", words = { "cpu", "gpu" } })
  local gpu = device ~= "cpu" and machine.gpus("--device", "add --device cpu")[1]
  if device == "gpu" and not gpu then
    problem.raise("--device gpu", "this machine has no GPU that qlc can use")
  end
  local memory = flags.read(options, "memory", { kind = "size" })
  return {
    hardware = { kind = gpu and "local" or "cpu", count = 1, memory = memory },
    parallel = false,
    precision = flags.read(options, "precision", PRECISION),
  }
end

---A session on the job's device that can read the adapters' files.
---@param job Job
---@return Session
function forward.open_adapters(job)
  local session = sessions.open(job.device.backend == "cuda")
  for index, adapter in ipairs(job.adapters) do
    local folder = job.loras[index].folder
    if folder then
      session:add_source("adapter " .. adapter.name, files.join(folder, "adapter_model.safetensors"))
    end
  end
  return session
end

---@param session Session
---@param name string
---@param model? Model
local function add_model(session, name, model)
  if not model or model.random then
    return
  end
  model.source:fetch_weights()
  unread.check_tensors(model)
  session:add_source(name, model.source.folder)
  for _, rename in ipairs(model.renames) do
    session:rename(rename.stored, rename.module)
  end
  if model.tie then
    session:check_tie(model.tie.head, model.tie.embeddings)
  end
end

---One that can read the model's too, and those of a teacher that is open.
---@param job Job
---@return Session
function forward.open(job)
  local session = forward.open_adapters(job)
  add_model(session, "model", job.model)
  add_model(session, "teacher", job.model.teacher)
  return session
end

---@param job Job
---@param loss table
---@param examples integer in the token file
---@param changes? table to what the passes are told
---@return Graph
function forward.derive(job, loss, examples, changes)
  local data = { train = { examples = 0 }, eval = { examples = math.max(examples, 1) } }
  local capacity = { tokens = 16, targets = 16, segments = 16, examples = 16 }
  local compute = search.DTYPES[job.device.precision]
  local graph = job.model:build(capacity, compute, job.recipe.settings.train.seed, loss)
  local learning = with(jobs.learning(with(job, { data = data })), { forward_only = true, sampling = false })
  graph:derive(with(learning, changes or {}))
  return graph
end

---@param job Job
---@param graph Graph derived
---@param choices table
---@return Graph
function forward.lower(job, graph, choices)
  local fixed = with(candidates.FIXED[job.device.backend], { gpu = job.device.backend == "cuda" })
  return (graph:lower(with(fixed, choices)))
end

---@param job Job
---@param shapes table[]
---@return table[] choices from the fastest to the smallest
local function levels_of(job, shapes)
  local levels, layers = table.move(shapes, 1, #shapes, 1, {}), {}
  for layer = 1, job.model:planned_layers() do
    layers[layer] = layer - 1
  end
  for _, shape in ipairs(job.device.backend == "cuda" and shapes or {}) do
    levels[#levels + 1] = with(shape, { streamed = layers, host_embeddings = true })
  end
  return levels
end

---@param job Job
---@param session Session
---@return integer device_bytes
---@return integer? host_bytes beside a GPU
local function room_of(job, session)
  local free = math.max(0, session:free_bytes() - MARGIN_BYTES)
  local host <close> = job.device.backend == "cuda" and sessions.open(false) or nil
  return math.min(free, job.recipe.settings.hardware.memory or free), host and host:free_bytes()
end

---Loads the first shape that fits.
---@param job Job
---@param session Session
---@param graph Graph derived
---@param shapes table[] choices, from the fastest to the smallest
---@param remedy string what would make the smallest smaller
---@param unpacked? Graph one to try first, with all that follows from its weights computed on loading
function forward.load(job, session, graph, shapes, remedy, unpacked)
  local room, host_room = room_of(job, session)
  local levels, needed, arenas = levels_of(job, shapes), nil, nil
  if unpacked then
    table.insert(levels, 1, with(shapes[1], { unpacked = true }))
  end
  for _, choices in ipairs(levels) do
    local lowered = forward.lower(job, choices.unpacked and unpacked or graph, choices)
    arenas = lowered:memory()
    needed = arenas.device + (host_room and 0 or arenas.pinned)
    local share = choices.unpacked and UNPACKED_SHARE or 1
    if needed <= share * room and arenas.pinned <= (host_room or room) then
      session:load(lowered)
      provenance.check_digests(job.origin, session)
      return
    end
    lowered:release()
  end
  local place = job.device.name
  if needed <= room then
    needed, room, place = arenas.pinned, host_room or room, "host"
  end
  local format = "this does not fit: it needs at least %s on the %s, and has %s; free some memory, or %s"
  local message = format:format(summaries.size(needed), place, summaries.size(room), remedy)
  error(problem.new(message, problem.DOES_NOT_FIT))
end

return forward
