-- The shapes of micro-batch that the search tries: a token capacity, and the chunks of the head and the MLP.
local losses = require "losses"
local prefixes = require "planner.prefixes"
local problem = require "host.problem"
local rollouts = require "job.rollouts"

local shapes = {}

-- Matmuls gain nothing from more rows than these.
local MOST_TOKENS = { cuda = 16384, cpu = 2048 }
-- Uneven examples leave a matmul's last tiles part empty, as if it had this many more rows.
local IDLE_TOKENS = { cuda = 256, cpu = 0 }
-- A rank's pieces of an example end in part-empty tiles, as if each query had this many more keys a rank.
local IDLE_KEYS = 64
local MOST_CAPACITIES, MOST_CHUNKS = 5, 64
-- A step's tokens are a sum, and so about normal. These are the middles of its fifths, in deviations.
local FIFTHS = { -1.28, -0.52, 0, 0.52, 1.28 }

-- From the fastest to the smallest.
local CHUNKINGS = {
  cuda = { { head = 2048 }, { head = 512 }, { head = 1024, mlp = 4096 }, { head = 128, mlp = 512 } },
  cpu = { { head = 256 }, { head = 32, mlp = 128 } },
}
-- A GPU whose head runs in chunks of fewer rows is short of memory, and halves weights of more bytes.
local LEAN_HEAD_ROWS, LEAN_STAGED_BYTES = 1024, 128 << 20

---@class Load one average micro-batch
---@field tokens integer
---@field targets integer
---@field segments integer
---@field examples integer
---@field keys_per_query number
---@field idle_tokens integer

---@alias CodeReading { rows: integer, idle_rows: integer, always?: boolean }

---@class Shape
---@field capacity Counts of one rank, as is the load
---@field whole_tokens integer that a micro-batch may have, over all the ranks that divide it
---@field head_rows integer
---@field mlp_rows integer
---@field most_staged_bytes? integer
---@field code_reading? CodeReading
---@field micro_batches number in a step, on average
---@field step_tokens number as metrics.jsonl counts them: both sides of a pair in full
---@field load Load
---@field saved_share? number of the examples' tokens, by sharing prefixes

---@class Lengths
---@field sums integer[] of the longest training example, the two longest, and so on up to a whole step
---@field longest integer
---@field unevenness number the deviation of a step's tokens, as a share of their mean
---@field keys_per_query number that a training token attends to, on average

---@param job Job
---@return Lengths
local function measure(job)
  local data = rollouts.workload(job)
  local lengths, sums = table.move(data.train.lengths, 1, data.train.examples, 1, {}), { [0] = 0 }
  table.sort(lengths)
  local longest, scores = lengths[#lengths], -(data.train.unseen_keys or 0)
  for _, length in ipairs(data.eval.lengths) do
    longest = math.max(longest, length)
  end
  local mean, spread = data.train.tokens / #lengths, 0
  for _, length in ipairs(lengths) do
    scores, spread = scores + length * (length + 1) / 2, spread + (length / mean - 1) ^ 2
  end
  for examples = 1, math.min(#lengths, data.global_batch) do
    sums[examples] = sums[examples - 1] + lengths[#lengths + 1 - examples]
  end
  return {
    sums = sums, longest = longest, keys_per_query = scores / data.train.tokens,
    unevenness = math.sqrt(spread / #lengths * (1 / #sums - 1 / #lengths)),
  }
end

---How many examples of the mean length weigh as much as a replica's step, in each fifth of all steps.
---@param job Job
---@param examples number of a replica
---@return number[] rising
local function step_weights(job, examples)
  local weights, lengths, train = {}, assert(job.lengths), rollouts.workload(job).train
  local heaviest = lengths.sums[math.ceil(examples)] / (train.tokens / train.examples)
  for index, deviations in ipairs(FIFTHS) do
    weights[index] = math.max(1, math.min(heaviest, examples * (1 + deviations * lengths.unevenness)))
  end
  return weights
end

---The least, to 1%, in which nine of ten steps take at most so many micro-batches.
---@param sample SampledSteps
---@param replicas integer
---@param micro_batches integer
---@param low integer
---@param high integer
---@return integer
local function capacity_for(sample, replicas, micro_batches, low, high)
  while high - low > low // 100 do
    local middle = (low + high) // 2
    if prefixes.pack(sample, { tokens = middle }, replicas).micro_batches <= micro_batches + 0.1 then
      high = middle
    else
      low = middle + 1
    end
  end
  return math.max(low, prefixes.pack(sample, { tokens = high }, replicas).most.tokens)
end

---Every micro-batch computes its prefixes again, so each capacity just lets a step do with a whole number
---of them. The largest has room for a prefix besides.
---@param job Job
---@param sample SampledSteps
---@param replicas integer
---@param most integer
---@return integer[] falling
local function sharing_capacities(job, sample, replicas, most)
  local capacities, longest = {}, job.lengths.longest
  local tokens = math.min(most + longest, job.lengths.sums[#job.lengths.sums])
  local micro_batches = math.ceil(prefixes.pack(sample, { tokens = tokens }, replicas).micro_batches - 0.1)
  local least = longest + 1 -- `longest` itself has no room for more targets
  while tokens >= least and micro_batches <= #job.lengths.sums and #capacities <= MOST_CAPACITIES do
    tokens = capacity_for(sample, replicas, micro_batches, least, tokens)
    capacities[#capacities + 1] = tokens ~= capacities[#capacities] and tokens or nil
    micro_batches = math.ceil(micro_batches * 1.4)
  end
  capacities[#capacities + 1] = longest
  return capacities
end

---Each holds the longest examples of a replica's whole step, of half that, and so on down to one example.
---Uneven examples seldom come that long together, so two more hold seven and nine of ten whole steps.
---@param job Job
---@param lengths Lengths
---@param layout Layout
---@return integer[] falling
local function token_capacities(job, lengths, layout)
  local replicas, useful = layout.replicas, MOST_TOKENS[job.device.backend] * layout.context
  local settings, sums, longest = job.recipe.settings, lengths.sums, lengths.longest
  local examples = math.ceil(#sums / replicas)
  local pinned, sample = settings.execution.micro_batch_tokens, prefixes.of(job).sample
  if pinned and pinned < longest then
    local format = "micro_batch_tokens is %d, but the longest example has %d tokens and is never split"
    problem.raise(job.recipe.where "execution.micro_batch_tokens", format, pinned, longest)
  elseif pinned then
    return { math.max(longest, math.min(pinned, sums[examples])) }
  elseif sample then
    return sharing_capacities(job, sample, replicas, useful)
  end
  local capacities = {}
  while examples > 1 and sums[examples] > longest and #capacities + 1 < MOST_CAPACITIES do
    if sums[examples] <= useful then
      capacities[#capacities + 1] = sums[examples]
    end
    examples = (examples + 1) // 2
  end
  capacities[#capacities + 1] = longest
  local own_examples, train = math.ceil(#sums / replicas), rollouts.workload(job).train
  local most = math.min(sums[own_examples] - 1, useful)
  for _, weight in ipairs { table.unpack(step_weights(job, own_examples), #FIFTHS - 1) } do
    local tokens = math.ceil(math.ceil(weight) * train.tokens / train.examples)
    capacities[#capacities + 1] = tokens > longest and tokens <= most and tokens or nil
  end
  table.sort(capacities, function(a, b)
    return a > b
  end)
  return capacities
end

---@param job Job
---@param tokens integer
---@param keys_per_query number
---@param replicas integer
---@return Shape
local function unchunked(job, tokens, keys_per_query, replicas)
  local train, global_batch = rollouts.workload(job).train, rollouts.workload(job).global_batch
  local step_examples = train.examples / math.ceil(train.examples / global_batch)
  local length, most_examples = train.tokens / train.examples, math.min(global_batch, tokens)
  local own_examples = replicas > 1 and math.ceil(step_examples / replicas) or step_examples
  local counted = 0
  for _, weight in ipairs(step_weights(job, own_examples)) do
    local fits_whole = weight * length <= tokens
    counted = counted + (fits_whole and 1 or math.ceil(weight / (tokens // length)))
  end
  local micro_batches = counted / #FIFTHS
  local examples = own_examples / micro_batches
  local segments = #losses.find(job.recipe.settings.loss).segments
  return {
    capacity = {
      tokens = tokens, targets = tokens, examples = most_examples,
      segments = math.min(tokens, segments * most_examples),
    },
    whole_tokens = tokens, head_rows = tokens, mlp_rows = tokens,
    micro_batches = micro_batches,
    step_tokens = step_examples * (length + (train.prompt_tokens or 0) / train.examples),
    load = {
      tokens = math.ceil(examples * length), targets = math.ceil(examples * train.targets / train.examples),
      segments = segments * math.ceil(examples), examples = math.ceil(examples),
      keys_per_query = keys_per_query,
      idle_tokens = job.lengths.sums[1] > length and IDLE_TOKENS[job.device.backend] or 0,
    },
  }
end

---Takes the load from real steps. A shared row may be a target many times, so there is room for what those
---need, but not at the least capacity: sharing never raises the least memory.
---@param job Job
---@param sample SampledSteps
---@param shape Shape it is changed
---@param replicas integer
local function share_prefixes(job, sample, shape, replicas)
  local capacity = shape.capacity
  if capacity.tokens > job.lengths.longest then
    local most = prefixes.pack(sample, { tokens = capacity.tokens }, replicas).most
    capacity.targets = math.max(capacity.targets, most.targets)
    capacity.segments = math.max(capacity.segments, most.segments)
  end
  local packed = prefixes.pack(sample, capacity, replicas)
  for count in pairs(capacity) do
    local each = packed[count] / packed.tokens * packed.busiest_tokens / packed.micro_batches
    shape.load[count] = math.min(capacity[count], math.ceil(each - 1e-6))
  end
  shape.load.keys_per_query, shape.micro_batches = packed.keys_per_query, packed.micro_batches
  shape.step_tokens, shape.saved_share = packed.path_tokens, prefixes.saved_share(packed)
end

---Leaves the shape a rank's part of each micro-batch. runtime/batch/dividing.c says why that is room enough.
---@param shape Shape it is changed
---@param parts integer
---@param shares_prefixes boolean
local function divide(shape, parts, shares_prefixes)
  local capacity, load = shape.capacity, shape.load
  capacity.tokens, capacity.segments = math.ceil(capacity.tokens / parts), capacity.segments + 1
  capacity.targets = shares_prefixes and capacity.targets or capacity.tokens + capacity.segments
  load.tokens, load.targets = math.ceil(load.tokens / parts), math.ceil(load.targets / parts)
  load.keys_per_query = load.keys_per_query + IDLE_KEYS * parts
end

---Equal chunks of at most `rows`, unless that makes so many that the plan itself would be large.
---@param tokens integer
---@param rows? integer
---@return integer
local function chunk_rows(tokens, rows)
  return math.ceil(tokens / math.min(MOST_CHUNKS, math.ceil(tokens / (rows or tokens))))
end

---@param job Job
---@param shape Shape
---@return CodeReading?
local function code_reading(job, shape)
  local pins, load = job.recipe.settings.execution, shape.load
  if pins.fuse_dequantizing or pins.fuse_dequantizing == nil and pins.fuse and job.device.hopper_kernels then
    local rows = math.ceil(load.tokens / math.ceil(load.tokens / shape.mlp_rows))
    return { rows = rows, idle_rows = load.idle_tokens, always = pins.fuse_dequantizing }
  end
  return nil
end

---@param job Job
---@param layout Layout
---@return Shape[] the largest first and the smallest last
function shapes.list(job, layout)
  local replicas = layout.replicas
  job.lengths = job.lengths or measure(job)
  local pins, sample, list, seen = job.recipe.settings.execution, prefixes.of(job).sample, {}, {}
  for _, tokens in ipairs(token_capacities(job, job.lengths, layout)) do
    for _, chunking in ipairs(CHUNKINGS[job.device.backend]) do
      local shape = unchunked(job, tokens, job.lengths.keys_per_query, replicas)
      if sample then
        share_prefixes(job, sample, shape, replicas)
      end
      if layout.context > 1 then
        divide(shape, layout.context, prefixes.of(job).on)
      end
      local rows = shape.capacity.tokens
      shape.head_rows = chunk_rows(shape.capacity.targets, pins.head_rows or chunking.head)
      -- Every chunk dequantizes the MLP's weights again, so the search stops at eight, unless they are long.
      local eighth = math.min(math.ceil(rows / 8), MOST_TOKENS[job.device.backend])
      local mlp_rows = chunking.mlp and math.max(chunking.mlp, eighth)
      shape.mlp_rows = chunk_rows(rows, pins.mlp_rows or mlp_rows)
      local is_lean = pins.halve_weights == nil and job.device.backend == "cuda"
        and shape.head_rows < math.min(LEAN_HEAD_ROWS, shape.capacity.targets // 2)
      shape.most_staged_bytes = pins.halve_weights and 0 or is_lean and LEAN_STAGED_BYTES or nil
      shape.code_reading = code_reading(job, shape)
      local key = ("%d %d %d"):format(rows, shape.head_rows, shape.mlp_rows)
      if not seen[key] then
        list[#list + 1], seen[key] = shape, true
      end
    end
  end
  return list
end

return shapes
