-- A chosen rung in few words and numbers: what was chosen, and what each choice saves and costs.
local ladders = require "planner.ladder"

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

---@param job Job
---@param ladder Ladder
---@param rung integer
---@return { choices: table, costs: table }
function digests.of(job, ladder, rung)
  local shape, step_s, costs = ladder.shape, ladder.rungs[rung].step_s, {}
  local layers = { recompute = {}, offload = {}, stream_weights = {}, host_embeddings = {} }
  local function count(choice, layer, bytes, seconds)
    local cost = costs[choice] or { saved_bytes = 0, step_share = 0 }
    if bytes > 0 then
      table.insert(layers[choice], layer)
      cost.saved_bytes = cost.saved_bytes + math.floor(bytes)
      cost.step_share = cost.step_share + seconds * shape.micro_batches / step_s
    end
    costs[choice] = cost
  end
  for number, policy in ipairs(ladders.policies_at(ladder, rung)) do
    local prices, recomputed = ladder.prices.layers[number], 0
    for index, value in ipairs(prices.saved) do
      recomputed = recomputed + (policy.split.fates[index] == "recompute" and value.token_bytes or 0)
    end
    count("recompute", number - 1, recomputed * shape.capacity.tokens, policy.recompute_s)
    count("offload", number - 1, policy.offloaded_bytes, policy.offload_s)
    count("stream_weights", number - 1, policy.streamed and prices.weight_bytes or 0, policy.stream_s)
  end
  local on_host = ladder.rungs[rung].host_embeddings
  count("host_embeddings", 0, on_host and ladder.prices.embedding_bytes or 0, ladder.lookup_s)
  for _, cost in pairs(costs) do
    cost.step_share = math.floor(cost.step_share * 1e4 + 0.5) / 1e4
  end
  local choices = {
    precision = job.device.precision, fuse = job.recipe.settings.execution.fuse,
    micro_batch_tokens = shape.capacity.tokens, micro_batches = shape.micro_batches,
    head_rows = shape.head_rows, mlp_rows = shape.mlp_rows, host_embeddings = on_host,
    recomputed_layers = digests.ranges(layers.recompute),
    offloaded_layers = digests.ranges(layers.offload),
    streamed_layers = digests.ranges(layers.stream_weights),
  }
  return { choices = choices, costs = costs }
end

return digests
