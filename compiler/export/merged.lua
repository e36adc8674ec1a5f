-- A Hugging Face folder with the adapters merged in. Each tensor that changes is computed by a small program
-- of its own, and the others are copied, so memory holds one tensor at a time.
local cards = require "export.cards"
local companions = require "export.companions"
local files = require "native.files"
local forward = require "serve.forward"
local json = require "native.json"
local problem = require "host.problem"
local progress = require "hub.progress"
local quantization = require "models.quantization"
local shards = require "export.shards"
local tensor_names = require "models.tensor_names"
local tensors = require "native.tensors"
local with = require "host.with"

local merged = {}

local HEAD, HEAD_BIAS = "lm_head.weight", "lm_head.bias"
local FLOAT_BYTES = { F32 = 4, BF16 = 2, F16 = 2 }

---@class MergeOptions
---@field dtype "F32"|"BF16"|"F16"
---@field shard_bytes integer

---@class MergedEntry: TensorEntry
---@field computed? string the name that the program knows it by; without one it is copied
---@field transposed? boolean
---@field stack? string the module, if it is a stack's
---@field blocks? { first: integer, last: integer, count: integer } its share; each expert has `count`

---@param job Job
---@param stack? string the module of one, which is then all that the graph computes
---@return Graph
function merged.derive(job, stack)
  local quantized = {}
  for index, weight in ipairs(quantization.resolve(job.model, job.recipe.settings.quant)) do
    quantized[index] = with(weight, { decoded_once = true })
  end
  local learning = { merge = true, merged_stack = stack, quantized = quantized }
  return forward.derive(job, { kind = "sft" }, 0, learning)
end

---Leaves one tensor of the derived graph in the session, in the place of the last.
---@param job Job
---@param session Session
---@param graph Graph
---@param name string
---@param paused? boolean
function merged.compute(job, session, graph, name, paused)
  session:load(forward.lower(job, graph, { capacity = forward.NO_ROWS, merged_tensor = name }), paused)
  collectgarbage() -- Lua does not see how large the last program was
end

---Each `session:advance()` then leaves the next expert's matrix in the session, under the stack's name.
---@param job Job
---@param session Session
---@param module string
function merged.begin_stack(job, session, module)
  merged.compute(job, session, merged.derive(job, module), module .. ".weight", true)
end

---A weight that the checkpoint holds under other names keeps them, and a stack its layout. Their entries sort
---in its order, so that it is computed once.
---@param model Model
---@param linear Linear
---@param stored table<string, TensorEntry> by their modules' names; those that are replaced go
---@param entries table<string, MergedEntry>
local function add_pieces(model, linear, stored, entries)
  local experts, pieces, computed = linear.experts or 1, #linear.stored, linear.module .. ".weight"
  local is_fused, rows = not linear.stored[1]:find "%*", linear.outputs // pieces
  for block = 0, is_fused and 0 or experts * pieces - 1 do
    local name = linear.stored[block % pieces + 1]:gsub("%*", block // pieces)
    local old = stored[name] or stored[name .. "_blocks"]
      or problem.raise(model.source.folder, "%s is missing", name)
    local shape = linear.transposed and { linear.inputs, rows } or { rows, linear.inputs }
    local count = is_fused and experts or 1
    entries[("%s %09d"):format(computed, block)] = {
      name = old.name:gsub("_blocks$", ""), dtype = "F32", computed = computed,
      shape = is_fused and linear.experts and { experts, table.unpack(shape) } or shape,
      transposed = linear.transposed, bytes = count * rows * linear.inputs * FLOAT_BYTES.F32,
      blocks = { first = block, last = block + count - 1, count = pieces },
      stack = linear.experts and linear.module,
    }
    for _, suffix in ipairs { "", "_blocks", "_scales", "_scale_inv" } do
      stored[name .. suffix] = nil
    end
  end
end

---@param model Model
---@param files_hold table<string, TensorEntry>
---@param shapes table<string, integer[]> of the tensors that are computed; it loses those that lie in pieces
---@return table<string, MergedEntry> by the name that the model's graph has for each
local function kept_entries(model, files_hold, shapes)
  local entries, stored = {}, {}
  for _, name in ipairs(json.keys(files_hold)) do
    stored[tensor_names.renamed(name, model.renames)] = files_hold[name]
  end
  for _, linear in ipairs(model.linears) do
    if linear.stored and shapes[linear.module .. ".weight"] then
      add_pieces(model, linear, stored, entries)
      shapes[linear.module .. ".weight"] = nil
    end
  end
  for _, name in ipairs(json.keys(stored)) do
    local owner = model.quantized and quantization.owner_of_part(name)
    if owner and not shapes[owner] and not (model.scoring and owner == HEAD) then
      problem.raise(model.source.folder, "%s is quantized, and is no part of what qlc can dequantize", owner)
    end
    entries[name] = not owner and stored[name] or nil
  end
  return entries
end

---@param model Model
---@param entries table<string, MergedEntry>
---@param shapes table<string, integer[]>
local function add_computed(model, entries, shapes)
  local transposed = {}
  for _, linear in ipairs(model.linears) do
    transposed[linear.module .. ".weight"] = linear.transposed
  end
  for name, shape in pairs(shapes) do
    local old, rows, columns = entries[name], shape[1], shape[2]
    entries[name] = {
      name = old and old.name or name, dtype = "F32", computed = name, transposed = transposed[name],
      shape = old and #old.shape == 1 and { columns } or transposed[name] and { columns, rows } or shape,
      bytes = rows * columns * FLOAT_BYTES.F32,
    }
  end
end

---@param entries table<string, MergedEntry>
---@param dtype string
---@return MergedEntry[]
---@return integer bytes
local function converted(entries, dtype)
  local list, total = {}, 0
  for index, name in ipairs(json.keys(entries)) do
    local entry = entries[name]
    local unit = FLOAT_BYTES[entry.dtype]
    local changes = unit and { dtype = dtype, bytes = entry.bytes // unit * FLOAT_BYTES[dtype] }
    list[index] = with(entry, changes or {})
    total = total + list[index].bytes
  end
  return list, total
end

---@param job Job
---@param session Session
---@param graph Graph
---@param entry MergedEntry
---@param file file*
local function write_computed(job, session, graph, entry, file)
  local blocks = entry.blocks or { first = 0, last = 0, count = 1 }
  if not entry.stack then
    merged.compute(job, session, graph, entry.computed)
  elseif blocks.first == 0 then
    merged.begin_stack(job, session, entry.stack)
  end
  for block = blocks.first, blocks.last do
    local piece = block % blocks.count
    if entry.stack and piece == 0 then
      session:advance()
    end
    tensors.write(session, entry.computed, file, entry.dtype, entry.transposed, piece, blocks.count)
  end
end

---@param job Job on the CPU, in fp32
---@param folder string
---@param options MergeOptions
function merged.write(job, folder, options)
  local model, graph = job.model, merged.derive(job)
  local session <close> = forward.open(job)
  session:add_source("files", model.source.folder) -- without the model's renaming
  local shapes = tensors.merged(graph)
  local entries = kept_entries(model, shards.read(tensors.files(session, "files")), shapes)
  local tied = job.tables.tied and not shapes[HEAD]
  entries[HEAD] = not tied and entries[HEAD] or nil
  if model.scoring then
    entries[HEAD], entries[HEAD_BIAS] = nil, nil
  end
  add_computed(model, entries, shapes)
  files.create_folder(folder)
  companions.write(job, folder, { dtype = options.dtype, tied = tied })
  files.write(files.join(folder, "README.md"), cards.merged(job, options.dtype))

  local list, total_bytes = converted(entries, options.dtype)
  local shown <close> = progress.start("merging", total_bytes)
  local done_bytes = 0
  shards.write(folder, list, options.shard_bytes, function(entry, file)
    ---@cast entry MergedEntry
    if entry.computed then
      write_computed(job, session, graph, entry, file)
    else
      tensors.copy(session, "files", entry.name, file, options.dtype)
    end
    done_bytes = done_bytes + entry.bytes
    shown:update(done_bytes)
  end)
end

return merged
