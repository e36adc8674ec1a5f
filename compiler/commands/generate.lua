-- qlc generate: the model's answer or score for a prompt, or for the recipe's own rows.
local answers = require "serve.answers"
local decode = require "serve.decode"
local examples = require "serve.examples"
local flags = require "serve.flags"
local forward = require "serve.forward"
local json = require "native.json"
local open_trained = require "serve.trained"
local scoring = require "serve.scoring"
local speeches = require "serve.speech"
local subjects = require "serve.subject"
local trained_without_template = require "serve.plain_prompts"

local BATCH = { cuda = 64, cpu = 16 }

---@type Flag[]
local FLAGS = {
  { name = "--prompt", short = "-p", value = "TEXT", help = "answer this, through the chat template" },
  { name = "--answer", value = "TEXT", help = "an answer to it, for a model with a score head to score" },
  { name = "--system", value = "TEXT", help = "a system message to go before it" },
  { name = "--raw", help = "continue the prompt as plain text, with no chat template" },
  { name = "--chat", help = "use the template even if the adapter was trained on prompts without it" },
  { name = "--split", value = "train|eval", help = "answer these rows' prompts, as JSONL" },
  { name = "--limit", value = "N", help = "how many of the rows (all)" },
  { name = "--json", help = "write a prompt's answer as a line of JSON too" },
  { name = "--batch", value = "N", help = "the most rows at a time" },
}

---Checks the flags, and turns their texts into values.
---@param options table<string, any>
local function read_options(options)
  answers.read_options(options)
  options.limit = flags.read(options, "limit", { kind = "integer", min = 1, max = 1 << 31 })
  options.batch = flags.read(options, "batch", { kind = "integer", min = 1, max = 1024 })
  options.split = flags.read(options, "split", { kind = "word", words = { "train", "eval" } })
  if options.kwargs and not options.prompt then
    flags.misuse "--chat-template-kwargs goes with --prompt"
  elseif (options.prompt == nil) == (options.split == nil) then
    flags.misuse "give either --prompt TEXT or --split eval"
  elseif options.split and (options.system or options.raw or options.chat) then
    flags.misuse "--chat, --system and --raw go with --prompt; the recipe makes the prompts of its rows"
  elseif options.raw and options.chat then
    flags.misuse "give either --raw or --chat"
  elseif options.split and options.answer then
    flags.misuse "--answer goes with --prompt"
  elseif options.prompt and options.limit then
    flags.misuse "--limit goes with --split"
  end
end

---JSON lets DEL stand, and system.print would spell it in a way that JSON lacks.
---@param line table
local function write_json(line)
  answers.write(json.encode(line):gsub("\127", "\\u007f") .. "\n")
end

---Writes a line for each prompt, in their order.
---@param speech Speech
---@param prompts integer[][]
---@param references integer[][]
---@return fun(sequence: Sequence)
local function line_writer(speech, prompts, references)
  local waiting, written = {}, 0
  return function(grown)
    waiting[grown.number] = grown.finish and grown
    while waiting[written + 1] do
      written = written + 1
      local sequence, reference = waiting[written], references[written]
      write_json(json.object({
        prompt = speech:text(prompts[written]), reference = reference and speech:answer(reference),
        answer = speech:answer(sequence.answer), finish = sequence.finish,
        prompt_ids = prompts[written], answer_ids = sequence.answer,
      }, { "prompt", "reference", "answer", "finish", "prompt_ids", "answer_ids" }))
      waiting[written] = nil
    end
  end
end

---@param subject Subject
---@param job Job
---@param options table<string, any>
---@return Example[]
local function read_rows(subject, job, options)
  return examples.with_file(subject, job, function(path)
    return (examples.read(path, options.split, options.limit or math.maxinteger, job.recipe.where "data"))
  end)
end

---@param subject Subject
---@param job Job
---@param speech Speech
---@param options table<string, any>
---@return boolean
local function is_raw(subject, job, speech, options)
  local is_told = options.raw or options.chat or options.system or options.kwargs
  return options.raw or not is_told and trained_without_template(subject, job, speech)
end

---@param subject Subject
---@param job Job
---@param speech Speech
---@param options table<string, any>
local function answer(subject, job, speech, options)
  if options.answer then
    flags.misuse "--answer is for a reward model or a classifier; this model writes its own"
  end
  local prompts, references = {}, {}
  for index, example in ipairs(options.split and read_rows(subject, job, options) or {}) do
    prompts[index], references[index] = examples.split(example)
  end
  if options.prompt then
    local raw = is_raw(subject, job, speech, options)
    prompts[1] = speech:prompt(options.prompt, options.system, raw, options.kwargs)
  end
  local observe = (options.split or options.json) and line_writer(speech, prompts, references)
  local request = answers.request(speech, options)
  decode.run(job, request, prompts, options.batch, observe or answers.text_writer(speech))
end

---@param subject Subject
---@param job Job
---@param speech Speech
---@param options table<string, any>
local function score(subject, job, speech, options)
  for _, flag in ipairs(answers.FLAGS) do
    if options[flag.name:sub(3)] and flag.name ~= "--chat-template-kwargs" then
      flags.misuse("%s is for a model that writes text; this one gives scores", flag.name)
    end
  end
  local rows = options.split and read_rows(subject, job, options)
    or { scoring.example(job, speech, options, is_raw(subject, job, speech, options)) }
  scoring.run(job, speech, rows, options.batch, function(line)
    if options.split or options.json then
      write_json(line)
    else
      answers.write((line.label or line.score) .. "\n")
    end
  end)
end

---@type Command
return {
  summary = "answer or score a prompt, or the recipe's own rows, with a trained adapter or the base model",
  operands = { "RECIPE_OR_PLAN" },
  flags = flags.joined(FLAGS, answers.FLAGS, subjects.FLAGS, forward.FLAGS),
  run = function(options, path)
    read_options(options)
    local subject = subjects.open(path, options, forward.overrides(options))
    local job = open_trained(subject)
    options.batch = options.batch or BATCH[job.device.backend]
    local respond = job.model.scoring and score or answer
    respond(subject, job, speeches.open(job), options)
  end,
}
