-- A pipeline's stages: what messages and sums add to their time, how long a step takes through all of them,
-- and where to cut the layers. A layout without a pipeline has one stage.
local memory_levels = require "planner.levels"
local layouts = require "planner.layouts"

local stages = {}

local SMALL_SUMS = 4 -- in a step, of metrics, the norm and the ranks' decisions

---@class Stage
---@field layout Layout
---@field index integer from 0
---@field first_layer integer from 0
---@field end_layer integer

---@param layout Layout
---@param cuts integer[] each stage's first layer, and then the number of layers
---@return Stage[]
function stages.cut(layout, cuts)
  local list = {}
  for number = 1, layout.pipeline do
    list[number] = {
      layout = layout, index = number - 1, first_layer = cuts[number], end_layer = cuts[number + 1],
    }
  end
  return list
end

---@param job Job
---@param layout Layout
---@return Stage
function stages.uncut(job, layout)
  return stages.cut(layouts.uncut(job.device, layout), { 0, job.model:planned_layers() })[1]
end

---@param job Job
---@param layout Layout
---@param purpose string
---@param members integer
---@param floats number
---@return number
local function sum_s(job, layout, purpose, members, floats)
  return 2 * (members - 1) / members * 4 * floats / layouts.link(layout, job.device, purpose)
end

---@param job Job
---@param stage Stage
---@param prices Prices the stage's
---@return number
local function exposed_reduction_s(job, stage, prices)
  local layout, backward_s, divided = stage.layout, 0, 0
  for _, layer in ipairs(prices.layers) do
    backward_s, divided = backward_s + layer.backward_s, divided + (layer.divided_parameters or 0)
  end
  local all = job.trainable_parameters * #prices.layers / job.model:planned_layers()
  local members = layout.replicas * layout.context
  local seconds = sum_s(job, layout, "replicas", members, math.max(0, all - divided * layout.expert))
    + sum_s(job, layout, "expert_replicas", members // layout.expert, divided)
  local latency_s = SMALL_SUMS * math.log(layout.ranks, 2) * job.device.message_s
  -- The last bucket has no backward pass left to hide behind.
  return math.max(seconds / prices.gradient_buckets, seconds - backward_s) + latency_s
end

---@param job Job
---@param stage Stage
---@param shape Shape
---@param prices Prices the stage's
---@return number
local function messages_s(job, stage, shape, prices)
  local layout = stage.layout
  local bytes = shape.load.tokens * prices.layers[#prices.layers].crossing_token_bytes
  local each_s = job.device.message_s + bytes / layouts.link(layout, job.device, "stages")
  return layout.pipeline > 1 and 2 * each_s or 0
end

---@param job Job
---@param stage Stage
---@param shape Shape
---@param prices Prices of the stage's own work, and its layers alone
---@param host_bytes number the most that may be put there
---@param frontiers table to keep the layers' policies in, between calls for one shape and layout
---@return Levels
function stages.levels(job, stage, shape, prices, host_bytes, frontiers)
  local layout = stage.layout
  prices.other_s = prices.other_s + messages_s(job, stage, shape, prices)
  prices.update_s = prices.update_s + exposed_reduction_s(job, stage, prices)
  return memory_levels.build(job, shape, prices, {
    host_bytes = host_bytes, first_layer = stage.first_layer, frontiers = frontiers,
    in_flight = layout.pipeline - stage.index, shards = layout.shard,
    shard_bytes_per_s = layouts.link(layout, job.device, "shards"),
  })
end

---@class Pace
---@field step_s number as if the stage never waited for another
---@field update_s number the part of that which comes once a step

---The first micro-batch passes through every stage, and the others follow at the slowest one's pace.
---@param paces Pace[]
---@param micro_batches number
---@return number
function stages.step_s(paces, micro_batches)
  local total_s, slowest_s, update_s = 0, 0, 0
  for _, pace in ipairs(paces) do
    local each_s = (pace.step_s - pace.update_s) / micro_batches
    total_s, slowest_s = total_s + each_s, math.max(slowest_s, each_s)
    update_s = math.max(update_s, pace.update_s)
  end
  return #paces == 1 and paces[1].step_s or total_s + (micro_batches - 1) * slowest_s + update_s
end

return stages
