-- Memory levels: for one shape of micro-batch, plans from the fastest to the smallest. Each level changes one
-- layer's policy, always where a byte is freed for the least time. No level depends on the device's memory.
local places = require "planner.places"
local policies = require "planner.policies"
local with = require "host.with"

local memory_levels = {}

-- A lean level costs the search a trial, so the thriftiest must be this much slower.
local LEAN_GAIN = 1.05

---@class Level
---@field layer? integer from 1, with
---@field policy? Policy
---@field host_embeddings? boolean
---@field host_optimizer? boolean
---@field policies? Policy[] by layer, at the last levels, which have less in flight than their bytes show
---@field bytes number that stay on the device; what is live only briefly comes on top
---@field step_s number

---@class Levels
---@field shape Shape
---@field prices Prices
---@field first_layer integer the model's number for its first, from 0
---@field in_flight integer
---@field [integer] Level
---@field first Policy[] by layer
---@field lean Policy[]
---@field thriftiest Policy[]
---@field least_host_bytes number that the pins put there at any level
---@field trials table<integer, Candidate> of the levels tried so far
---@field lookup_s number what embeddings on the host add to a micro-batch
---@field moments_s number likewise for the optimizer's state, which crosses the link both ways once a step

---@param prices LayerPrices|SavedValue
---@param factor number
local function scale_times(prices, factor)
  for key, price in pairs(prices) do
    prices[key] = key:find "_s$" and price * factor or price
  end
end

---The prices of a whole micro-batch, from those of one chunk.
---@param graph Graph
---@param shape Shape
---@param device Device
---@param links table<string, Link>
---@return Prices
function memory_levels.price(graph, shape, device, links)
  local load = with(shape.load, {
    fill = shape.load.tokens / shape.capacity.tokens, code_reading = shape.code_reading,
  })
  local parts = math.ceil(load.tokens / shape.mlp_rows)
  local head_parts = math.max(1, math.ceil(load.targets / shape.head_rows))
  local chunk = { tokens = math.ceil(load.tokens / parts), targets = math.ceil(load.targets / head_parts) }
  load.layer_targets, chunk.layer_targets = load.targets, math.ceil(load.targets / parts)
  local prices = graph:price(with(load, chunk), device, links)
  prices.head_s, prices.other_s = prices.head_s * head_parts, prices.other_s * parts
  prices.reference_s = prices.reference_s and graph:price(load, device, links).reference_s
  for _, layer in ipairs(prices.layers) do
    scale_times(layer, parts)
    for _, value in ipairs(layer.saved) do
      scale_times(value, parts)
    end
  end
  return prices
end

---@param layer LayerPrices
---@return string
local function signature(layer)
  local parts = { string.pack("ddd", layer.forward_s, layer.backward_s, layer.weight_bytes) }
  parts[2] = layer.teaches and "teaches" or nil
  for _, value in ipairs(layer.saved) do
    parts[#parts + 1] = string.pack("dd", value.token_bytes, value.recompute_s or -1)
  end
  return table.concat(parts)
end

---@class Move
---@field layer? integer
---@field policy? Policy
---@field host_embeddings? boolean
---@field host_optimizer? boolean
---@field freed number
---@field seconds number
---@field slope number
---@field order integer

---Fills in the levels' first, lean and thriftiest policies, pricing each distinct layer once.
---@param levels Levels
---@param terms Terms
---@param known table<string, { [number]: { [1]: Policy[], [2]: Policy, [3]: Policy }, all: Policies }>
---@return Move[]
local function layer_moves(levels, terms, known)
  local moves, host_bytes = {}, terms.host_bytes
  local circumstances = ("dddddd"):pack(terms.in_flight, terms.capacity_tokens, terms.fill, terms.shards,
    terms.shard_bytes_per_s, terms.sampling_passes)
  for number, layer in ipairs(levels.prices.layers) do
    layer.signature = layer.signature or signature(layer)
    local key = circumstances .. layer.signature
    known[key] = known[key] or { all = policies.all(layer, terms) }
    local by_share = known[key]
    by_share[host_bytes] = by_share[host_bytes] or { policies.best(by_share.all, layer, terms) }
    local slope, frontier, thriftiest, lean = 0, table.unpack(by_share[host_bytes])
    levels.first[number], levels.thriftiest[number], levels.lean[number] = frontier[1], thriftiest, lean
    levels.least_host_bytes = levels.least_host_bytes + by_share.all.least_host_bytes
    for index = 2, #frontier do
      local from, to = frontier[index - 1], frontier[index]
      local freed, seconds = from.resident_bytes - to.resident_bytes, to.seconds - from.seconds
      slope = math.max(slope, seconds / freed) -- rounding must not put a layer's moves out of order
      moves[#moves + 1] = {
        layer = number, policy = to, freed = freed, seconds = seconds, slope = slope, order = #moves,
      }
    end
  end
  return moves
end

---A layer's share of the host may be too small for its weights, so the last level pools what is left of them.
---@param levels Levels
---@param terms Terms
local function stream_into_spare_host(levels, terms)
  if not terms.uses_host then
    return
  end
  local spare_bytes = 0
  for _, policy in ipairs(levels.thriftiest) do
    spare_bytes = spare_bytes + terms.host_bytes - policy.host_bytes
  end
  for number, layer in ipairs(levels.prices.layers) do
    local policy = levels.thriftiest[number]
    local is_free = policies.streaming_pin(layer, terms.pins) == nil
    local own_bytes = layer.weight_bytes / terms.shards
    if is_free and not policy.streamed and own_bytes <= spare_bytes then
      levels.thriftiest[number] = policies.streaming(layer, policy, terms)
      spare_bytes = spare_bytes - own_bytes
    end
  end
end

---@param levels Levels
---@param layers Policy[]
---@param host_embeddings boolean
---@param host_optimizer boolean
---@return Level
local function level_of(levels, layers, host_embeddings, host_optimizer)
  local prices = levels.prices
  local bytes = prices.persistent_bytes - (host_embeddings and prices.input.weight_bytes or 0)
    - (host_optimizer and prices.optimizer_bytes or 0)
  local seconds = prices.head_s + prices.other_s + (host_embeddings and levels.lookup_s or 0)
    + (host_optimizer and levels.moments_s or 0)
  for number, layer in ipairs(prices.layers) do
    bytes = bytes - layer.weight_bytes + layers[number].resident_bytes
    seconds = seconds + layer.forward_s + layer.backward_s + layers[number].seconds
  end
  local step_s = prices.update_s + seconds * levels.shape.micro_batches
  return {
    bytes = bytes, step_s = step_s, host_embeddings = host_embeddings, host_optimizer = host_optimizer,
  }
end

---@class Footing
---@field host_bytes number the most that may be put there
---@field first_layer integer
---@field in_flight integer micro-batches whose activations are saved at once
---@field shards integer
---@field shard_bytes_per_s number
---@field frontiers table a cache

---@param job Job
---@param shape Shape
---@param prices Prices
---@param footing Footing
---@return Levels
function memory_levels.build(job, shape, prices, footing)
  local device, pins, host_bytes = job.device, job.recipe.settings.execution, footing.host_bytes
  local uses_host = device.backend == "cuda"
  local lookup_s = shape.load.tokens * prices.input.table_token_bytes / device.link_bytes_per_s
  local levels = {
    shape = shape, prices = prices, first_layer = footing.first_layer, first = {}, lean = {}, thriftiest = {},
    in_flight = footing.in_flight, lookup_s = lookup_s, trials = {}, least_host_bytes = 0,
    moments_s = 2 * prices.optimizer_bytes / device.link_bytes_per_s / shape.micro_batches,
  }
  local pinned = prices.input.weight_bytes > 0 and pins.host_embeddings == true
  local movable = prices.input.weight_bytes > 0 and pins.host_embeddings == nil and uses_host
    and prices.input.weight_bytes <= host_bytes
  -- Only a mixture's adapters are large enough for it to pay, and its experts need most of the host.
  local moments_pinned = pins.host_optimizer == true
  local moments_movable = pins.host_optimizer == nil and uses_host and job.model.mixture == true
    and prices.optimizer_bytes > 0 and prices.optimizer_bytes <= host_bytes / 4
  host_bytes = host_bytes - ((moments_pinned or moments_movable) and prices.optimizer_bytes or 0)
  local terms = {
    -- Spare memory gains more as places for sampling, which also reads the weights as they are stored.
    may_keep_weights = uses_host and pins.keep_dequantized == nil and not pins.fuse_dequantizing
      and places.least_passes(job) == 0,
    pins = pins, uses_host = uses_host, link_bytes_per_s = device.link_bytes_per_s,
    host_bytes = (host_bytes - ((pinned or movable) and prices.input.weight_bytes or 0)) / #prices.layers,
    capacity_tokens = shape.capacity.tokens, fill = shape.load.tokens / shape.capacity.tokens,
    sampling_passes = places.least_passes(job) / shape.micro_batches,
    in_flight = footing.in_flight, shards = footing.shards, shard_bytes_per_s = footing.shard_bytes_per_s,
  }
  local moves = layer_moves(levels, terms, footing.frontiers)
  stream_into_spare_host(levels, terms)
  if movable then
    local freed = prices.input.weight_bytes
    moves[#moves + 1] = {
      host_embeddings = true, freed = freed, seconds = lookup_s, slope = lookup_s / freed, order = -1,
    }
  end
  if moments_movable then
    local freed, seconds = prices.optimizer_bytes, levels.moments_s
    moves[#moves + 1] = {
      host_optimizer = true, freed = freed, seconds = seconds, slope = seconds / freed, order = -2,
    }
  end
  -- Among equals the lowest layer goes first: it has the longest wait for its backward pass.
  table.sort(moves, function(a, b)
    return a.slope < b.slope or (a.slope == b.slope and a.order < b.order)
  end)
  levels[1] = level_of(levels, levels.first, pinned, moments_pinned)
  for index, move in ipairs(moves) do
    local below = levels[index]
    levels[index + 1] = {
      layer = move.layer, policy = move.policy,
      host_embeddings = move.host_embeddings or below.host_embeddings,
      host_optimizer = move.host_optimizer or below.host_optimizer,
      bytes = below.bytes - move.freed, step_s = below.step_s + move.seconds * shape.micro_batches,
    }
  end
  local function ending(layers)
    local level = level_of(levels, layers, pinned or movable, moments_pinned or moments_movable)
    level.policies, level.step_s = layers, math.max(level.step_s, levels[#levels].step_s)
    return level
  end
  local lean, last = ending(levels.lean), ending(levels.thriftiest)
  levels[#levels + 1] = lean.step_s * LEAN_GAIN < last.step_s and lean or nil
  levels[#levels + 1] = last
  return levels
end

---@param levels Levels
---@param number integer of a level
---@return Policy[] by layer
function memory_levels.policies_at(levels, number)
  if levels[number].policies then
    return levels[number].policies
  end
  local layers = table.move(levels.first, 1, #levels.first, 1, {})
  for index = 2, number do
    local level = levels[index]
    if level.layer then
      layers[level.layer] = level.policy
    end
  end
  return layers
end

return memory_levels
