-- Predictions for a layout from the whole model's prices, without building any stage's program: a bound that
-- ignores memory, and an estimate that also says where to cut the layers.
local layouts = require "planner.layouts"
local stages = require "planner.stages"
local with = require "host.with"

local estimates = {}

-- A stage that does not fit is slower than any that does, and the more so the more it lacks.
local UNFIT_S = 1e9

---@class Whole
---@field job Job
---@field layout Layout
---@field shape Shape
---@field prices Prices
---@field room_bytes number for what a level counts
---@field host_bytes number
---@field frontiers table a cache

---@param job Job
---@param layout Layout
---@param shape Shape
---@param prices Prices
---@return number step_s that no plan beats
function estimates.bound(job, layout, shape, prices)
  local link, total_s = layouts.link(layout, job.device, "shards"), prices.head_s + prices.other_s
  for _, layer in ipairs(prices.layers) do
    local gather_s = layer.weight_bytes * (1 - 1 / layout.shard) / link
    total_s = total_s + math.max(layer.forward_s, gather_s)
      + math.max(layer.backward_s - (layer.restore_s or 0), layer.backward_s > 0 and gather_s or 0)
  end
  local slowest_s = math.max(total_s / layout.pipeline, prices.head_s)
  return total_s + (shape.micro_batches - 1) * slowest_s
end

---The stage's regions: its layers, and what comes before them if it is the first or after them if the last.
---@param whole Prices
---@param stage Stage
---@return Prices
local function share_of(whole, stage)
  local layers = table.move(whole.layers, stage.first_layer + 1, stage.end_layer, 1, {})
  local is_first, is_last = stage.first_layer == 0, stage.end_layer == #whole.layers
  if is_first and is_last then
    return with(whole, {})
  end
  local bytes = (is_first and whole.input.parameter_bytes or 0)
    + (is_last and whole.output.parameter_bytes or 0)
  for _, layer in ipairs(layers) do
    bytes = bytes + layer.parameter_bytes
  end
  return with(whole, {
    layers = layers, persistent_bytes = bytes,
    input = with(whole.input, { weight_bytes = is_first and whole.input.table_bytes or 0 }),
    head_s = is_last and whole.head_s or 0, other_s = is_last and whole.other_s or 0,
    update_s = whole.update_s * #layers / #whole.layers,
  })
end

---@param whole Whole
---@param stage Stage
---@return Pace
local function pace_of(whole, stage)
  local prices = share_of(whole.prices, stage)
  local levels = stages.levels(whole.job, stage, whole.shape, prices, whole.host_bytes, whole.frontiers)
  for _, level in ipairs(levels) do
    if level.bytes <= whole.room_bytes then
      return { step_s = level.step_s, update_s = prices.update_s }
    end
  end
  return { step_s = UNFIT_S + levels[#levels].bytes - whole.room_bytes, update_s = prices.update_s }
end

---Cuts that give each stage the same time, with the head in the last.
---@param prices Prices
---@param count integer
---@return integer[]
local function even_cuts(prices, count)
  local before_s, layers = { [0] = 0 }, #prices.layers
  for number, layer in ipairs(prices.layers) do
    before_s[number] = before_s[number - 1] + layer.forward_s + layer.backward_s
  end
  local cuts = { 0 }
  for index = 1, count - 1 do
    local cut, aim_s = cuts[index] + 1, (before_s[layers] + prices.head_s) * index / count
    while cut < layers - (count - index) and before_s[cut] + before_s[cut + 1] < 2 * aim_s do
      cut = cut + 1
    end
    cuts[index + 1] = cut
  end
  cuts[count + 1] = layers
  return cuts
end

---Moves one cut by a layer if that speeds up the slower of its two stages.
---@param cuts integer[]
---@param at integer
---@param pace fun(number: integer, first_layer: integer, end_layer: integer): Pace
---@return boolean moved
local function nudge(cuts, at, pace)
  local function slower_s(cut)
    local has_layers = cuts[at - 1] < cut and cut < cuts[at + 1]
    return has_layers and math.max(pace(at - 1, cuts[at - 1], cut).step_s, pace(at, cut, cuts[at + 1]).step_s)
      or math.huge
  end
  local toward_slower = pace(at - 1, cuts[at - 1], cuts[at]).step_s > pace(at, cuts[at], cuts[at + 1]).step_s
  local cut = cuts[at] + (toward_slower and -1 or 1)
  local better = slower_s(cut) < slower_s(cuts[at])
  cuts[at] = better and cut or cuts[at]
  return better
end

---An early stage has more micro-batches in flight, so memory can slow it down or rule its share out.
---@param whole Whole
---@return number step_s
---@return integer[] cuts
---@return boolean fits
function estimates.balance(whole)
  local layout, known = whole.layout, {}
  local function pace(number, first_layer, end_layer)
    local key = ("%d %d %d"):format(number, first_layer, end_layer)
    local stage = { layout = layout, index = number - 1, first_layer = first_layer, end_layer = end_layer }
    known[key] = known[key] or pace_of(whole, stage)
    return known[key]
  end
  local cuts = even_cuts(whole.prices, layout.pipeline)
  repeat
    local moved = false
    for at = 2, layout.pipeline do
      moved = nudge(cuts, at, pace) or moved
    end
  until not moved
  local paces, slowest_s = {}, 0
  for number = 1, layout.pipeline do
    paces[number] = pace(number, cuts[number], cuts[number + 1])
    slowest_s = math.max(slowest_s, paces[number].step_s)
  end
  local fits = slowest_s < UNFIT_S
  return fits and stages.step_s(paces, whole.shape.micro_batches) or slowest_s, cuts, fits
end

return estimates
