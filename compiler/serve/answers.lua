-- What qlc generate and qlc chat share: the flags that shape an answer, and showing one as it grows.
local flags = require "serve.flags"
local json = require "native.json"
local problem = require "host.problem"
local system = require "native.system"

local answers = {}

local MAX_NEW_TOKENS, MAX_TOKENS = 256, 1 << 20

---@type Flag[]
answers.FLAGS = {
  { name = "--chat-template-kwargs", value = "JSON", help = "variables for the template, as an object" },
  { name = "--max-new-tokens", value = "N", help = ("the longest answer (%d)"):format(MAX_NEW_TOKENS) },
  { name = "--sample", help = "draw tokens as generation_config.json says, instead of the likeliest" },
  { name = "--temperature", value = "T", help = "sample at this temperature" },
  { name = "--top-k", value = "K", help = "sample among the K likeliest tokens" },
  { name = "--top-p", value = "P", help = "sample among the likeliest tokens that have probability P" },
  { name = "--repetition-penalty", value = "R", help = "make tokens already seen less likely; 1 does not" },
  { name = "--seed", value = "N", help = "seeds the sampling (0)" },
}

local NUMBERS = {
  seed = { kind = "integer", min = 0, max = 1 << 53 },
  temperature = { kind = "number", min = 0, max = 1000 },
  ["max-new-tokens"] = { kind = "integer", min = 1, max = MAX_TOKENS },
  ["top-k"] = { kind = "integer", min = 0, max = 1 << 31 },
  ["top-p"] = { kind = "number", above = 0, max = 1 },
  ["repetition-penalty"] = { kind = "number", above = 0, max = 1000 },
}

---Checks those flags, and turns their texts into values.
---@param options table<string, any>
function answers.read_options(options)
  for _, name in ipairs(json.keys(NUMBERS)) do
    options[name] = flags.read(options, name, NUMBERS[name])
  end
  local kwargs = options["chat-template-kwargs"]
  options.kwargs = kwargs and json.decode(kwargs)
  if kwargs and (type(options.kwargs) ~= "table" or json.is_array(options.kwargs)) then
    flags.misuse [[--chat-template-kwargs is JSON like '{"enable_thinking":false}']]
  end
end

---@param options table<string, any>
---@param defaults Config
---@return Drawing
local function drawing_of(options, defaults)
  local samples = options.sample or options.temperature or options["top-k"] or options["top-p"]
  return {
    temperature = samples and (options.temperature or defaults:number("temperature", 1)) or 0,
    top_k = options["top-k"] or math.floor(defaults:number("top_k", 0)),
    top_p = options["top-p"] or defaults:positive("top_p", 1),
    repetition_penalty = options["repetition-penalty"] or defaults:positive("repetition_penalty", 1),
    seed = options.seed or 0,
  }
end

---@param speech Speech
---@param options table<string, any>
---@return Request
function answers.request(speech, options)
  return {
    stops = speech:stop_list(), drawing = drawing_of(options, speech.generation),
    max_new_tokens = options["max-new-tokens"] or speech.generation:size("max_new_tokens", MAX_NEW_TOKENS),
    context = speech.context or MAX_TOKENS,
  }
end

---@param text string
function answers.write(text)
  system.print(text)
  local written, cause = io.stdout:flush()
  if not written then
    problem.raise("standard output", "%s", cause)
  end
end

---Shows the answer as it grows, but for a character whose bytes have not all come.
---@param speech Speech
---@return fun(sequence: Sequence)
function answers.text_writer(speech)
  local shown = 0
  return function(sequence)
    local text = speech:answer(sequence.answer)
    if sequence.finish or text:sub(-3) ~= "\u{FFFD}" then
      answers.write(text:sub(shown + 1) .. (sequence.finish and "\n" or ""))
      shown = #text
    end
    if sequence.finish == "length" then
      system.notify(("the answer was cut off after %d tokens"):format(#sequence.answer))
    end
  end
end

return answers
