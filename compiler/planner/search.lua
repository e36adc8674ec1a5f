-- Chooses how one stage of a job runs: the fastest memory level of any shape that fits. Levels are tried in
-- order of predicted time, and only those that might fit are lowered and placed.
local candidates = require "planner.candidates"
local jobs = require "job"
local memory_levels = require "planner.levels"
local layouts = require "planner.layouts"
local places = require "planner.places"
local prefixes = require "planner.prefixes"
local shapes = require "planner.shapes"
local stages = require "planner.stages"
local with = require "host.with"

local search = {}

local DTYPES = { bf16 = "bf16", fp16 = "f16", fp32 = "f32", fp8 = "bf16" }
search.DTYPES = DTYPES
local CLOSE_TO_LEAST = 1.25 -- times the least memory; see viable_shapes

---@class Known what the searches of one graph share
---@field prices table<string, Prices>
---@field levels table<string, Levels>
---@field frontiers table
---@field passing_bytes? number
---@field unplaced table<Levels, Graph> the trial that gave it, of the last level

---@class Derived
---@field graph Graph
---@field mode Inspection
---@field dumps string
---@field snapshot_bytes integer of host memory, from which a checkpoint is written
---@field slowest_s? number a search gives up on steps that take longer
---@field links table<string, Link>
---@field known Known

---@class Search: Derived
---@field job Job
---@field stage Stage
---@field shapes Shape[]
---@field groups string[]
---@field reserve_bytes integer

---Rank 0 holds the snapshot of all stages. The other ranks of its stage are planned alike.
---@param job Job
---@param stage Stage
---@param graph Graph the stage's
---@return integer
local function snapshot_bytes(job, stage, graph)
  if stage.layout.pipeline == 1 then
    return graph:saved_bytes(stage.layout.expert)
  elseif stage.index > 0 then
    return 0
  end
  local whole = search.derive(job, stages.uncut(job, stage.layout), "trial")
  whole.graph:release()
  return whole.snapshot_bytes
end

---@param job Job
---@param stage Stage
---@param mode Inspection
---@return Derived
function search.derive(job, stage, mode)
  local settings, groups, learning = job.recipe.settings, layouts.groups(stage.layout), jobs.learning(job)
  local capacity = shapes.list(job, stage.layout)[1].capacity
  local graph = job.model:build(capacity, DTYPES[job.device.precision], settings.train.seed, settings.loss)
  learning.few_targets = learning.few_targets and not prefixes.outnumbered(job)
  learning.role = {
    stage = stage.index, stages = stage.layout.pipeline,
    first_layer = stage.first_layer, end_layer = stage.end_layer,
    replicas_group = groups.replicas, stages_group = groups.stages, ends_group = groups.ends,
    contexts = stage.layout.context, contexts_group = groups.contexts,
    experts = stage.layout.expert, experts_group = groups.experts,
    expert_replicas_group = groups.expert_replicas,
  }
  local dumps = graph:derive(learning, mode)
  return {
    graph = graph, mode = mode, dumps = dumps, snapshot_bytes = snapshot_bytes(job, stage, graph),
    links = layouts.layer_links(stage.layout, job.device),
    known = { prices = {}, levels = {}, frontiers = {}, unplaced = {} },
  }
end

---@param job Job
---@param stage Stage
---@param derived Derived
---@return Search
local function begin(job, stage, derived)
  local groups = derived.graph:groups()
  groups[#groups + 1] = layouts.groups(stage.layout).shards
  return {
    job = job, stage = stage, graph = derived.graph, mode = derived.mode, dumps = derived.dumps,
    snapshot_bytes = derived.snapshot_bytes, known = derived.known, slowest_s = derived.slowest_s,
    shapes = shapes.list(job, stage.layout), groups = groups, links = derived.links,
    reserve_bytes = layouts.reserve_bytes(stage.layout, job, groups),
  }
end

---@param job Job
---@param derived Derived
---@param shape Shape
---@return Prices prices which are shared
function search.prices(job, derived, shape)
  local known, load = derived.known.prices, shape.load
  local key = table.concat({
    load.tokens, load.targets, load.examples, shape.head_rows, shape.mlp_rows,
    next(derived.links) and shape.capacity.tokens or nil,
  }, " ")
  known[key] = known[key] or memory_levels.price(derived.graph, shape, job.device, derived.links)
  return known[key]
end

---@param state Search
---@param shape Shape
---@return Levels
local function levels_for(state, shape)
  local job, stage, known = state.job, state.stage, state.known
  local host_bytes = candidates.host_room(job, state)
  local key = table.concat({
    stage.layout.pipeline, stage.layout.replicas, stage.layout.shard, host_bytes,
    shape.capacity.tokens, shape.head_rows, shape.mlp_rows,
  }, " ")
  if not known.levels[key] then
    local prices = with(search.prices(job, state, shape), {})
    prices.layers = table.move(prices.layers, stage.first_layer + 1, stage.end_layer, 1, {})
    known.levels[key] = stages.levels(job, stage, shape, prices, host_bytes, known.frontiers)
  end
  return known.levels[key]
end

---@class Climb
---@field levels Levels
---@field level integer

---Moves to the first level that holds at most `bytes`. The last levels are never passed over, since they also
---have less in flight than their bytes show.
---@param climb Climb
---@param bytes number
local function climb_to(climb, bytes)
  local levels = climb.levels
  while climb.level < #levels and levels[climb.level].bytes > bytes and not levels[climb.level].policies do
    climb.level = climb.level + 1
  end
end

---@param state Search
---@return Climb[] climbs of the shapes that the predictions do not rule out
local function start_climbs(state)
  local capacity, climbs = state.job.device.capacity_bytes or math.huge, {}
  local host_bytes = math.max(0, candidates.host_room(state.job, state))
  for _, shape in ipairs(state.shapes) do
    local levels = levels_for(state, shape)
    if levels[#levels].bytes <= capacity and levels.least_host_bytes <= host_bytes then
      climbs[#climbs + 1] = { levels = levels, level = 1 }
      climb_to(climbs[#climbs], capacity - state.reserve_bytes)
    end
  end
  return climbs
end

---@param state Search
---@param climbs Climb[]
---@return fun(): Climb? fastest
local function fastest_of(state, climbs)
  return function()
    local fastest, least_s = nil, state.slowest_s or math.huge
    for _, climb in ipairs(climbs) do
      local level = climb.levels[climb.level]
      if level and level.step_s < least_s then
        fastest, least_s = climb, level.step_s
      end
    end
    return fastest
  end
end

---@param state Search
---@return boolean
local function may_be_tight(state)
  local levels = levels_for(state, state.shapes[#state.shapes])
  local passing_bytes = search.passing_bytes(state.job, state.stage, state)
  local least_bytes = levels[#levels].bytes + passing_bytes + state.reserve_bytes
  return state.job.device.capacity_bytes < CLOSE_TO_LEAST * least_bytes
end

---Places and verifies a level. Decoding ahead keeps the lower bound, but moves the gaps between buffers. The
---least memory is that of a plan without it, so close to that, such a plan decides whether a level fits.
---@param state Search
---@param levels Levels
---@param level integer
---@param changes table to its choices
---@return Candidate
local function place(state, levels, level, changes)
  local is_pinned = state.job.recipe.settings.execution.decode_ahead ~= nil
  local ahead = state.job.device.backend == "cuda" and not is_pinned and state.mode ~= "trial"
    and candidates.lower(state, levels, level, state.mode, with(changes, { decode_ahead = true }))
  if ahead and ahead.fits and not may_be_tight(state) then
    return ahead
  end
  local plain = candidates.lower(state, levels, level, state.mode, changes)
  local chosen = ahead and ahead.fits and plain.fits and ahead or plain
  if ahead then
    (chosen == ahead and plain or ahead).graph:release()
  end
  return chosen
end

---A trial's lower bound rules most levels out.
---@param state Search
---@param climb Climb
---@return Candidate
local function attempt(state, climb)
  local trial = candidates.try(state, climb.levels, climb.level)
  local is_final = not trial.fits or state.mode == "trial"
  return is_final and trial or place(state, climb.levels, climb.level, {})
end

---Close to the least memory, most token capacities cannot fit however they are chunked. One trial of each, in
---its smallest form, is cheaper than climbing all their levels.
---@param state Search
---@return Shape[]
local function viable_shapes(state)
  local list = state.shapes
  for index = #list - 1, 1, -1 do
    if list[index].capacity.tokens > list[index + 1].capacity.tokens then
      local levels = levels_for(state, list[index])
      if candidates.try(state, levels, #levels).total_bytes > state.job.device.capacity_bytes then
        return table.move(list, index + 1, #list, 1, {})
      end
    end
  end
  return list
end

---@param state Search
---@return Candidate? fastest that fits
local function find_fit(state)
  local capacity = state.job.device.capacity_bytes or math.huge
  for climb in fastest_of(state, start_climbs(state)) do
    local candidate = attempt(state, climb)
    if candidate.fits then
      local replicas = state.stage.layout.replicas
      return places.widen(state.job, replicas, candidate, function(level, sampling, placed)
        local changes = { sampling = sampling }
        return placed and place(state, climb.levels, level, changes)
          or candidates.lower(state, climb.levels, level, "trial", changes)
      end)
    elseif candidate.graph then
      candidate.graph:release()
    end
    local levels, excess = climb.levels, candidate.total_bytes - capacity
    local bytes = levels[climb.level].bytes
    -- The levels already spare the host all that the pins let them, so climbing on would not help there.
    climb.level = excess > 0 and climb.level + 1 or #levels + 1
    climb_to(climb, bytes - excess)
  end
end

---@param state Search
---@param mode Inspection
---@return Candidate
local function smallest(state, mode)
  local levels = levels_for(state, state.shapes[#state.shapes])
  -- This is the longest of all programs, and it is wanted only for its size, so a trial's graph will do.
  return mode == "checked" and candidates.place_kept(state, levels, #levels)
    or mode == "trial" and candidates.try(state, levels, #levels, not state.known.passing_bytes)
    or candidates.lower(state, levels, #levels, mode)
end

---@param job Job
---@param stage Stage
---@param derived Derived
---@return Candidate least of device memory
function search.smallest(job, stage, derived)
  return smallest(begin(job, stage, derived), derived.mode)
end

---@param job Job
---@param stage Stage
---@param derived Derived
---@return number bytes that its smallest plan holds only briefly, and so beyond what its level counts
function search.passing_bytes(job, stage, derived)
  local known = derived.known
  if not known.passing_bytes then -- a limit on the host hardly changes it
    local trial = smallest(begin(job, stage, derived), "trial")
    known.passing_bytes = trial.arenas.device - trial.levels[trial.level].bytes
  end
  return known.passing_bytes
end

---@param list Shape[]
---@param tokens integer
---@return Shape[]
local function with_capacity(list, tokens)
  local kept = {}
  for _, shape in ipairs(list) do
    kept[#kept + 1] = shape.capacity.tokens == tokens and shape or nil
  end
  return kept
end

---@param job Job
---@param stage Stage
---@param derived Derived
---@param tokens? integer the only token capacity to try
---@return Candidate? fastest that fits
function search.run(job, stage, derived, tokens)
  local state, capacity_bytes = begin(job, stage, derived), job.device.capacity_bytes
  if tokens then
    state.shapes = with_capacity(state.shapes, tokens)
  elseif state.slowest_s and not fastest_of(state, start_climbs(state))() then
    return nil
  elseif job.device.backend == "cuda" and may_be_tight(state) then
    local floor = smallest(state, "trial")
    if floor.total_bytes > capacity_bytes then
      return nil
    elseif capacity_bytes < CLOSE_TO_LEAST * floor.total_bytes then
      state.shapes = viable_shapes(state)
    end
  end
  return find_fit(state)
end

return search
