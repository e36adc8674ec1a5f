-- The chosen levels in few words and numbers: what was chosen, and what each choice saves and costs.
local layouts = require "planner.layouts"
local memory_levels = require "planner.levels"

local digests = {}

---@param layers integer[] ascending, from 0
---@return string such as "0-11, 14", or "none"
function digests.ranges(layers)
  local parts, first = {}, 1
  for index, layer in ipairs(layers) do
    if layers[index + 1] ~= layer + 1 then
      parts[#parts + 1] = first == index and tostring(layer) or layers[first] .. "-" .. layer
      first = index + 1
    end
  end
  return #parts > 0 and table.concat(parts, ", ") or "none"
end

---@param layers integer[] ascending, of the step's
---@param teacher? Model
---@return string such as "teacher:20-27 + 0-3", in which each model counts its own
local function named_ranges(layers, teacher)
  local taught, theirs, ours = teacher and teacher.layer_count or 0, {}, {}
  for _, layer in ipairs(layers) do
    table.insert(layer < taught and theirs or ours, layer < taught and layer or layer - taught)
  end
  if not theirs[1] then
    return digests.ranges(ours)
  end
  return "teacher:" .. digests.ranges(theirs) .. (ours[1] and " + " .. digests.ranges(ours) or "")
end

---@alias Tally fun(choice: string, layer: integer, bytes: number, seconds: number)

---@param stage Candidate
---@param shards integer
---@param count Tally
local function tally_stage(stage, shards, count)
  local levels = stage.levels
  local saved_tokens = levels.shape.capacity.tokens * levels.in_flight
  for number, policy in ipairs(memory_levels.policies_at(levels, stage.level)) do
    local prices, layer, recomputed = levels.prices.layers[number], levels.first_layer + number - 1, 0
    for index, value in ipairs(prices.saved) do
      recomputed = recomputed + (policy.split.fates[index] == "recompute" and value.token_bytes or 0)
    end
    count("recompute", layer, recomputed * saved_tokens, policy.recompute_s)
    count("offload", layer, policy.offloaded_bytes, policy.offload_s)
    count("stream_weights", layer, policy.streamed and prices.weight_bytes / shards or 0, policy.stream_s)
    if shards > 1 then
      count("shard", layer, prices.weight_bytes * (1 - 1 / shards), policy.gather_s)
    end
  end
  local on_host = stage.choices.host_embeddings
  count("host_embeddings", 0, on_host and levels.prices.input.weight_bytes or 0, levels.lookup_s)
  local moments_bytes = stage.choices.host_optimizer and levels.prices.optimizer_bytes or 0
  count("host_optimizer", 0, moments_bytes, levels.moments_s)
end

---@param job Job
---@param layout Layout
---@param stages Candidate[]
---@param step_s number
---@return { choices: table, costs: table } digest whose bytes are those of all stages together
function digests.of(job, layout, stages, step_s)
  local shape, costs, spans = stages[1].levels.shape, {}, {}
  local layers = {
    recompute = {}, offload = {}, stream_weights = {}, host_embeddings = {}, host_optimizer = {}, shard = {},
  }
  local function count(choice, layer, bytes, seconds)
    local cost = costs[choice] or { saved_bytes = 0, step_share = 0 }
    if bytes > 0 then
      table.insert(layers[choice], layer)
      cost.saved_bytes = cost.saved_bytes + math.floor(bytes)
      cost.step_share = cost.step_share + seconds * shape.micro_batches / step_s / #stages
    end
    costs[choice] = cost
  end
  local mlp_rows, decode_ahead, reads_codes, dequantized = shape.mlp_rows, false, false, {}
  for number, stage in ipairs(stages) do
    tally_stage(stage, layout.shard, count)
    local own = {}
    for index, policy in ipairs(memory_levels.policies_at(stage.levels, stage.level)) do
      own[index] = stage.levels.first_layer + index - 1
      if not policy.keeps_weights and stage.levels.prices.layers[index].reads_codes then
        reads_codes = true
      end
    end
    spans[number] = named_ranges(own, job.model.teacher)
    mlp_rows = math.min(mlp_rows, stage.choices.mlp_rows)
    local kept = stage.choices.keeping_weights
    table.move(kept, 1, #kept, #dequantized + 1, dequantized)
    decode_ahead = decode_ahead or stage.choices.decode_ahead
  end
  for _, cost in pairs(costs) do
    cost.step_share = math.floor(cost.step_share * 1e4 + 0.5) / 1e4
  end
  local sampling = stages[1].sampling
  local choices = {
    sampling = sampling and {
      places = stages[1].choices.sampling.places, waves = sampling.waves, cache_bytes = sampling.cache_bytes,
      step_share = math.floor(sampling.seconds / step_s * 1e4 + 0.5) / 1e4,
    },
    fuse = stages[1].choices.fuse, decode_ahead = decode_ahead, fuse_dequantizing = reads_codes or nil,
    share_prefixes = stages[1].choices.share_prefixes or false,
    layout = layout.ranks > 1 and layouts.describe(layout) or nil,
    stage_layers = #stages > 1 and table.concat(spans, ", ") or nil,
    micro_batch_tokens = shape.whole_tokens, micro_batches = math.floor(shape.micro_batches + 0.5),
    head_rows = stages[#stages].choices.head_rows, mlp_rows = mlp_rows,
    host_embeddings = stages[1].choices.host_embeddings, host_optimizer = layers.host_optimizer[1] and true,
    recomputed_layers = named_ranges(layers.recompute, job.model.teacher),
    offloaded_layers = named_ranges(layers.offload, job.model.teacher),
    dequantized_layers = dequantized[1] and named_ranges(dequantized, job.model.teacher),
    streamed_layers = named_ranges(layers.stream_weights, job.model.teacher),
  }
  return { choices = choices, costs = costs, stage_layers = spans }
end

return digests
