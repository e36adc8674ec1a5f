-- What a model with a score head says of examples: a label, a number, or a number for each answer of a pair.
local decode = require "serve.decode"
local forward = require "serve.forward"
local json = require "native.json"
local preference_pairs = require "data.pairs"
local problem = require "host.problem"
local scored = require "data.scored"

local scoring = {}

local KEYS = {
  "text", "prompt", "chosen", "rejected", "reference", "label", "probabilities", "scores", "score",
  "chosen_score", "rejected_score", "input_ids",
}

---A prompt and perhaps its answer, as a training row would have been encoded.
---@param job Job
---@param speech Speech
---@param options table<string, any> the command's
---@param raw boolean
---@return Example
function scoring.example(job, speech, options, raw)
  local vocabulary, text = speech.vocabulary, options.prompt .. (options.answer or "")
  local ids = speech:prompt(text, options.system, raw, options.kwargs)
  if speech.chat and not raw then
    local turns = { options.system and { role = "system", content = options.system } }
    turns[#turns + 1] = { role = "user", content = options.prompt }
    turns[#turns + 1] = options.answer and { role = "assistant", content = options.answer }
    ids = speech.chat:encode(turns, { options = options.kwargs }).ids
  elseif preference_pairs.wanted_by(job.recipe.settings.loss) then
    ids = vocabulary:encode_plain(text, 0).ids
  end
  local pad = scored.pad_id(job.model.source, job.model.config.values, job.tables.vocabulary)
  return { ids = scored.trim(ids, pad), labels = {}, segments = { #ids } }
end

---@param number number
---@return number rounded to the digits that fp32 has
local function shown(number)
  return tonumber(("%.7g"):format(number))
    or problem.raise(nil, "the scores are not finite; %s", forward.DIVERGED)
end

---@param labels string[]
---@param scores number[]
---@param class? integer the row's own
---@return table
local function classification(labels, scores, class)
  local best, total, probabilities, rounded = 1, 0, {}, {}
  for index, score in ipairs(scores) do
    best = score > scores[best] and index or best
  end
  for _, score in ipairs(scores) do
    total = total + math.exp(score - scores[best])
  end
  for index, label in ipairs(labels) do
    probabilities[label] = shown(math.exp(scores[index] - scores[best]) / total)
    rounded[index] = shown(scores[index])
  end
  return {
    reference = class and labels[class + 1], label = labels[best], scores = rounded,
    probabilities = json.object(probabilities, labels),
  }
end

---@param example Example
---@param labels string[]
---@param speech Speech
---@param scores number[][] of each of its sequences
---@return table
local function line_of(example, labels, speech, scores)
  if scores[2] then
    local prompt, chosen, rejected = table.unpack(preference_pairs.segments(example))
    return {
      prompt = speech:text(prompt.ids),
      chosen = speech:text(chosen.ids), rejected = speech:text(rejected.ids),
      chosen_score = shown(scores[1][1]), rejected_score = shown(scores[2][1]),
    }
  end
  local own = example.fields and example.fields.label[1]
  local line = labels[2] and classification(labels, scores[1], own --[[@as integer?]])
    or { reference = own and shown(own), score = shown(scores[1][1]) }
  line.text, line.input_ids = speech:text(example.ids), example.ids
  return line
end

---@param example Example
---@return integer[][] sequences a pair's prompt with each answer
local function sequences_of(example)
  local segments, sequences = preference_pairs.segments(example), {}
  for index = 2, #segments do
    local prompt, answer = segments[1].ids, segments[index].ids
    sequences[index - 1] = table.move(answer, 1, #answer, #prompt + 1, table.move(prompt, 1, #prompt, 1, {}))
  end
  return sequences[1] and sequences or { example.ids }
end

---@param job Job
---@param speech Speech
---@param examples Example[] with equally many segments
---@param batch integer the most sequences at a time
---@param observe fun(line: table) sees each example's, in their order
function scoring.run(job, speech, examples, batch, observe)
  local prompts, logits, done = {}, {}, 0
  for _, example in ipairs(examples) do
    local own = sequences_of(example)
    table.move(own, 1, #own, #prompts + 1, prompts)
  end
  local each = #prompts // #examples
  -- The token that follows is never read, so a sequence may fill the context.
  local request = { stops = {}, max_new_tokens = 1, context = (speech.context or math.maxinteger - 1) + 1 }
  decode.run(job, request, prompts, batch, function(sequence)
    logits[sequence.number] = sequence.logits
    while logits[done * each + 1] and logits[(done + 1) * each] do
      local scores = table.move(logits, done * each + 1, (done + 1) * each, 1, {})
      done = done + 1
      observe(json.object(line_of(examples[done], assert(job.model.scoring).labels, speech, scores), KEYS))
    end
  end)
end

return scoring
