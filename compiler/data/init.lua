-- From a recipe's data to the token file: stores the examples in file order, and counts.
local batches = require "data.batches"
local fields = require "data.fields"
local inputs = require "data.inputs"
local lengths = require "data.lengths"
local losses = require "losses"
local mixing = require "data.mixing"
local pipeline = require "data.pipeline"
local preference_pairs = require "data.pairs"
local problem = require "host.problem"
local prompts = require "data.prompts"
local samples = require "data.samples"
local summaries = require "data.summary"
local system = require "native.system"
local tokens = require "native.tokens"
local unpaired = require "data.unpaired"

local data = { describe = summaries.describe }

local SPLITS = { "train", "eval" }
local MAX_SYNTHETIC_TOKENS = 1 << 32

---@class ExampleOrigin
---@field split "train"|"eval"
---@field place string such as "rows.jsonl:12"

---@param recipe table
---@param config table
---@param visitor Visitor
local function synthesize(recipe, config, visitor)
  local settings = recipe.settings.data
  if settings.examples * settings.length > MAX_SYNTHETIC_TOKENS then
    local format = "%d examples of %d tokens are more than the limit of %d tokens"
    problem.raise(recipe.where "data", format, settings.examples, settings.length, MAX_SYNTHETIC_TOKENS)
  end
  visitor.begin { train = settings.examples, eval = 0, skipped = 0, unread = {} }
  local has_no_targets = losses.find(recipe.settings.loss).labels or prompts.wanted_by(recipe.settings.loss)
  local untrained = has_no_targets and settings.length
    or recipe.settings.loss.on == "all" and 0 or settings.prompt_length
  local declared = fields.of(recipe.settings.loss)
  local common = tokens.random_ids(settings.seed, 0, settings.shared_length, config.vocab_size)
  for number = 1, settings.examples do
    local ids, labels = tokens.random_ids(settings.seed, number, settings.length, config.vocab_size), {}
    table.move(common, 1, #common, 1, ids)
    for position, id in ipairs(ids) do
      labels[position] = position > untrained and id or tokens.IGNORED
    end
    local example = preference_pairs.wanted_by(recipe.settings.loss)
        and preference_pairs.synthetic(ids, number, recipe.settings, config.vocab_size)
      or { ids = ids, labels = labels }
    example.fields = fields.synthetic(declared, number)
    visitor.row(number, "example " .. number, { batches.pack(example) })
  end
end

---Lists start full, because Lua stores one that is filled out of order as a far larger hash table.
---@param count integer
---@return (integer|false)[]
local function unfilled(count)
  local list = {}
  for position = 1, count do
    list[position] = false
  end
  return list
end

---@param firsts (integer|false)[] in a split's order: the number of each row's first example, if it has one
---@param piece_counts table<integer, integer> by that number, for the rows that were split
---@param rows integer to take, starting again as often as needed
---@return integer[] numbers of the examples
local function in_order(firsts, piece_counts, rows)
  local numbers = {}
  for row = 0, rows - 1 do
    local first = firsts[row % #firsts + 1]
    for offset = 0, first and (piece_counts[first] or 1) - 1 or -1 do
      numbers[#numbers + 1] = first + offset
    end
  end
  return numbers
end

---@param recipe Recipe with one source
---@param source Source
---@param config table config.json
---@param located? Inputs none for synthetic data
---@param summary Summary is told what becomes of the rows
---@param keep fun(example: PackedExample, origin: ExampleOrigin): integer gives its number
---@return SourcePart
local function gather(recipe, source, config, located, summary, keep)
  local firsts, piece_counts, used_rows, visitor, sampler = {}, {}, {}, {}, nil
  local max_length = unpaired.wanted_by(recipe.settings.loss)
    and lengths.rule(recipe.settings.data, config).max_length
  local function drop(reason, rows)
    summary.dropped[reason] = rows > 0 and (summary.dropped[reason] or 0) + rows or summary.dropped[reason]
  end

  function visitor.begin(chosen)
    summaries.note_unread(summary, chosen.unread)
    drop("skipped", chosen.skipped)
    firsts.train, firsts.eval = unfilled(chosen.train), unfilled(chosen.eval)
    used_rows.train, used_rows.eval = mixing.weighed(recipe, chosen.train), chosen.eval
    sampler = samples.begin(math.min(chosen.train, used_rows.train), recipe.settings.train.global_batch)
  end

  function visitor.row(position, place, examples, reason)
    local split = position <= #firsts.train and "train" or "eval"
    position = split == "eval" and position - #firsts.train or position
    if position > used_rows[split] then
      return
    elseif not examples[1] then
      return drop(assert(reason), 1)
    end
    if max_length then
      examples = unpaired.answers(examples[1], max_length)
    end
    summary.split = summary.split + (examples[1].is_piece and 1 or 0)
    for _, example in ipairs(examples) do
      summaries.note(summary, example)
      local number = keep(example, { split = split, place = place })
      firsts[split][position] = firsts[split][position] or number
      if split == "train" then
        samples.offer(assert(sampler), position, number, example)
      end
    end
    piece_counts[firsts[split][position]] = (examples[2] or examples[1].is_piece) and #examples or nil
  end

  if located then
    pipeline.run(recipe, source, config, located, visitor)
  else
    synthesize(recipe, config, visitor)
  end
  local has_runs = next(piece_counts) ~= nil or used_rows.train > #firsts.train
  local part = { recipe = recipe, has_runs = has_runs, sampler = sampler }
  for _, split in ipairs(SPLITS) do
    part[split] = in_order(firsts[split], piece_counts, used_rows[split])
  end
  if not part.train[1] and recipe.settings.data.weight ~= 0 then
    problem.raise(recipe.where "data", "no row is left to train on: %s", summaries.explain_empty(summary))
  end
  return part
end

---Writes the token file, or with no path only computes its summary. On any problem no file is left.
---@param recipe table as recipe.load gives it
---@param source Source
---@param config table config.json
---@param tokens_path? string
---@param observe? fun(example: Example, origin: ExampleOrigin) sees each example, in file order
---@param observed? number how many it sees; all by default
---@return Summary
function data.prepare(recipe, source, config, tokens_path, observe, observed)
  if math.type(config.vocab_size) ~= "integer" or config.vocab_size < 1 then
    problem.raise(source:file "config.json", "vocab_size must be a positive integer")
  end
  local settings, sources = recipe.settings.data, mixing.sources(recipe)
  local located, paths = {}, {}
  for index, own in ipairs(settings.kind == "synthetic" and {} or sources) do
    located[index] = inputs.locate(own)
    table.move(located[index].files, 1, #located[index].files, #paths + 1, paths)
  end
  local writer <close> = tokens.create(tokens_path, losses.find(recipe.settings.loss), paths)
  -- These wait for their neighbours, and so every epoch has the first one's order.
  local judged = unpaired.wanted_by(recipe.settings.loss) and {}
  local summary = summaries.new(not judged and settings.shuffle or false)
  local sizes, keys = { length = {}, targets = {}, segments = {}, prompt = {} }, sources[2] and {}
  local is_sampled, note_columns = losses.find(recipe.settings.loss).sampling, {}

  local function store(example)
    writer:append(example.ids, example.labels, example.segments, example.fields, example.note)
    prompts.mark_columns(note_columns, example.note)
    example.prompt = is_sampled and tokens.prompt_length(example.labels)
    local count = #sizes.length + 1
    sizes.length[count], sizes.targets[count] = example.length, example.targets
    sizes.segments[count], sizes.prompt[count] = example.segments, example.prompt
    return count - 1
  end

  local function keep(example, origin)
    local number = judged and #judged or store(example)
    if judged then
      judged[number + 1] = example
    end
    if keys then
      keys[number + 1] = tonumber(system.hash(example.ids), 16)
    end
    if observe and number < (observed or math.huge) then
      observe(batches.unpack(example), origin)
    end
    return number
  end

  local parts = {}
  for index, own in ipairs(sources) do
    parts[index] = gather(own, source, config, located[index], summary, keep)
  end
  summary.dropped.trained_elsewhere = keys and mixing.drop_trained(parts, keys)
  local numbers = mixing.join(recipe, parts)
  if judged then
    summary.imbalance = unpaired.imbalance(recipe.settings.loss, judged, numbers.train)
    numbers = unpaired.mismatch(judged, numbers.train, recipe.settings.train.global_batch, parts, store)
  end
  for _, part in ipairs(parts) do
    summaries.count_source(summary, part.recipe.settings.data.name, #part.train, #part.eval)
  end
  for _, split in ipairs(SPLITS) do
    for _, number in ipairs(numbers[split]) do
      local at = number + 1
      summaries.count(summary, split, {
        length = sizes.length[at], targets = sizes.targets[at], segments = sizes.segments[at],
        prompt = sizes.prompt[at],
      })
    end
  end
  summary.note_columns = prompts.list_columns(note_columns, recipe.where "data")
  summary.ids, summary.sample = writer:ids(), samples.steps(recipe, parts)
  summary.hash = writer:finish(numbers.train, numbers.eval)
  return summary
end

return data
