-- Turns a memory level into a candidate: its choices, the graph that they lower to, and whether that fits.
local layouts = require "planner.layouts"
local memory_levels = require "planner.levels"
local places = require "planner.places"
local prefixes = require "planner.prefixes"
local rollouts = require "job.rollouts"
local with = require "host.with"

local candidates = {}

local MIB = 1 << 20
local FIXED = {
  cuda = { staging_bytes = 64 * MIB, workspace_bytes = 32 * MIB },
  cpu = { staging_bytes = 8 * MIB },
}
candidates.FIXED = FIXED
local CUDA_HOST_RESERVE_BYTES = 1024 * MIB
local INDEX_BYTES = 64 -- an example, in the token file's index and the packer
local FEED_BYTES = 80 -- a token, in the packer of every rank that has a part of its example
local ID_BYTES = 4 -- the packer compares a step's ids to find its prefixes
local PAGE_TABLE_SHARE = 512 -- the GPU keeps 8 bytes for each 4 KiB of pinned memory

---@class Choices
---@field capacity Counts
---@field head_rows integer
---@field mlp_rows integer
---@field recomputed integer[] buffers
---@field offloaded integer[] buffers
---@field most_staged_bytes? integer
---@field code_reading? CodeReading
---@field keeping_inputs integer[] layers
---@field keeping_weights integer[] layers
---@field streamed integer[] layers
---@field sharded? integer[] layers
---@field shards? integer
---@field shards_group? string
---@field host_embeddings boolean
---@field host_optimizer? true
---@field decode_ahead boolean
---@field fuse boolean
---@field share_prefixes? true
---@field sampling? SamplingChoices
---@field gpu boolean
---@field staging_bytes integer
---@field workspace_bytes? integer

---@class Candidate
---@field choices Choices
---@field graph Graph
---@field arenas table<string, integer>
---@field peak table<string, integer>
---@field total_bytes integer
---@field host_bytes integer
---@field fits boolean
---@field step_s number predicted, for a step of average examples
---@field update_s number
---@field sampling? SamplingPrice
---@field levels Levels
---@field level integer
---@field groups string[] that its collectives name
---@field dumps string

---@param job Job
---@param derived Derived
---@return integer
local function host_overhead_bytes(job, derived)
  local train, eval = job.data.train, job.data.eval
  local step_tokens = job.recipe.settings.train.global_batch * job.data.longest
  return derived.snapshot_bytes + INDEX_BYTES * (train.examples + eval.examples)
    + FEED_BYTES * job.data.longest
    + rollouts.workload(job).host_bytes
    + (prefixes.of(job).on and ID_BYTES * math.min(step_tokens, train.tokens + eval.tokens) or 0)
    + (job.device.backend == "cuda" and CUDA_HOST_RESERVE_BYTES or 0)
end

---@param job Job
---@param derived Derived
---@return number bytes that a rank's choices may put on the host
function candidates.host_room(job, derived)
  local taken = host_overhead_bytes(job, derived) + FIXED[job.device.backend].staging_bytes
  return (job.device.host_capacity_bytes or math.huge) - taken
end

---@param state Search
---@param levels Levels
---@param level integer
---@return Choices
local function choices_at(state, levels, level)
  local job, layout = state.job, state.stage.layout
  local shape, fixed = levels.shape, FIXED[job.device.backend]
  local dequantized = {}
  local buffers, streamed, keeping, all = { keep = {}, offload = {}, recompute = {} }, {}, {}, {}
  for number, policy in ipairs(memory_levels.policies_at(levels, level)) do
    all[number] = levels.first_layer + number - 1
    if policy.streamed then
      table.insert(streamed, all[number])
    end
    if policy.keeps_weights then
      table.insert(dequantized, all[number])
    end
    if policy.keeps_inputs then
      table.insert(keeping, all[number])
    end
    for index, value in ipairs(levels.prices.layers[number].saved) do
      local list = buffers[policy.split.fates[index]]
      table.move(value.buffers, 1, #value.buffers, #list + 1, list)
    end
  end
  return {
    capacity = shape.capacity, head_rows = shape.head_rows, mlp_rows = shape.mlp_rows,
    most_staged_bytes = shape.most_staged_bytes, code_reading = shape.code_reading,
    recomputed = buffers.recompute, offloaded = buffers.offload,
    streamed = streamed, keeping_inputs = keeping, keeping_weights = dequantized,
    sharded = layout.shard > 1 and all or nil, shards = layout.shard > 1 and layout.shard or nil,
    shards_group = layouts.groups(layout).shards,
    host_embeddings = levels[level].host_embeddings, fuse = job.recipe.settings.execution.fuse,
    decode_ahead = job.recipe.settings.execution.decode_ahead == true, gpu = job.device.backend == "cuda",
    share_prefixes = prefixes.of(job).on or nil, host_optimizer = levels[level].host_optimizer or nil,
    sampling = places.fewest(job, shape.capacity),
    staging_bytes = fixed.staging_bytes, workspace_bytes = fixed.workspace_bytes,
  }
end

---@param state Search
---@param levels Levels
---@param level integer
---@param choices Choices
---@param graph Graph lowered by them
---@param dumps string
---@return Candidate
local function candidate_of(state, levels, level, choices, graph, dumps)
  local device, arenas, peak = state.job.device, graph:memory()
  local host = arenas.pinned + host_overhead_bytes(state.job, state)
  local for_the_host = choices.gpu and arenas.pinned // PAGE_TABLE_SHARE or host
  local total = arenas.device + state.reserve_bytes + for_the_host
  local sampling = places.price(state.job, state.stage.layout.replicas, graph, choices)
  return {
    choices = choices, graph = graph, arenas = arenas, peak = peak, dumps = state.dumps .. dumps,
    total_bytes = total, host_bytes = choices.gpu and host or total,
    fits = total <= (device.capacity_bytes or total) and host <= (device.host_capacity_bytes or host),
    step_s = levels[level].step_s + (sampling and sampling.seconds - sampling.streaming_s or 0),
    update_s = levels.prices.update_s, sampling = sampling,
    levels = levels, level = level, groups = state.groups,
  }
end

---@param state Search
---@param levels Levels
---@param level integer
---@param mode Inspection
---@param changes? table to the level's choices
---@return Candidate
function candidates.lower(state, levels, level, mode, changes)
  local choices = with(choices_at(state, levels, level), changes or {})
  return candidate_of(state, levels, level, choices, state.graph:lower(choices, mode))
end

---@param state Search
---@param levels Levels
---@param level integer
---@param keeps? boolean its graph, for `place_kept`
---@return Candidate trial without its graph
function candidates.try(state, levels, level, keeps)
  if not levels.trials[level] then
    local trial = candidates.lower(state, levels, level, "trial")
    levels.trials[level] = with(trial, { graph = false })
    if keeps then
      state.known.unplaced[levels] = trial.graph
    else
      trial.graph:release()
    end
  end
  return levels.trials[level]
end

---@param state Search
---@param levels Levels
---@param level integer
---@return Candidate? placed if the level's trial kept its graph
function candidates.place_kept(state, levels, level)
  local graph = state.known.unplaced[levels]
  if not graph then
    return nil
  end
  local choices = choices_at(state, levels, level)
  graph:place(choices)
  state.known.unplaced[levels] = nil
  return candidate_of(state, levels, level, choices, graph, "")
end

return candidates
