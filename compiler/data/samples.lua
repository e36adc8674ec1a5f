-- A few steps' worth of the training examples, from all through an epoch, for the planner to pack.
local mixing = require "data.mixing"

local samples = {}

local MOST_STEPS, MOST_ROWS, MOST_BYTES = 32, 4096, 32 << 20 -- of each source

---@alias SampledExample { ids: string, targets: integer, segments: integer[]?, prompt: integer? }

---@class Sampler what is kept of one source
---@field examples table<integer, SampledExample> by number
---@field bytes integer
---@field step_rows integer
---@field stride integer steps from one that is kept to the next

---@param rows integer
---@param global_batch integer
---@return Sampler
function samples.begin(rows, global_batch)
  local steps = math.min(MOST_STEPS, math.ceil(MOST_ROWS / global_batch))
  local stride = math.max(1, math.ceil(rows / global_batch / steps))
  return { examples = {}, bytes = 0, step_rows = global_batch, stride = stride }
end

---@param sampler Sampler
---@param position integer of its row, in the order of use
---@param number integer
---@param example PackedExample
function samples.offer(sampler, position, number, example)
  if (position - 1) // sampler.step_rows % sampler.stride == 0 and sampler.bytes < MOST_BYTES then
    sampler.examples[number] = {
      ids = example.ids, targets = example.targets, segments = example.segments, prompt = example.prompt,
    }
    sampler.bytes = sampler.bytes + #example.ids
  end
end

---Among only a few of a source's examples, its repeats would meet in a step far more often than they do.
---@param part SourcePart
---@return integer[] numbers in order
local function kept_of(part)
  local all, distinct, seen = {}, {}, {}
  for _, number in ipairs(part.train) do
    if part.sampler.examples[number] then
      all[#all + 1], distinct[#distinct + 1], seen[number] = number, not seen[number] and number or nil, true
    end
  end
  return #all == #part.train and all or distinct
end

---The sources are mixed as the whole of them are. If all was kept, these are the first epoch's very steps.
---@param recipe Recipe
---@param parts SourcePart[]
---@return SampledExample[][] steps
function samples.steps(recipe, parts)
  local kept, examples, share = {}, {}, 1
  for index, part in ipairs(parts) do
    kept[index] = { train = kept_of(part), eval = {}, has_runs = part.has_runs }
    share = kept[index].train[1] and math.min(share, #kept[index].train / #part.train) or share
  end
  for index, part in ipairs(parts) do
    local own = kept[index]
    own.train = table.move(own.train, 1, math.min(#own.train, math.ceil(share * #part.train)), 1, {})
    for _, number in ipairs(own.train) do
      examples[number] = part.sampler.examples[number]
    end
  end
  local steps, global_batch = {}, recipe.settings.train.global_batch
  for position, number in ipairs(next(examples) and mixing.join(recipe, kept).train or {}) do
    local step = (position - 1) // global_batch + 1
    steps[step] = steps[step] or {}
    table.insert(steps[step], examples[number])
  end
  return steps
end

return samples
