-- Compiles a sampling routine for some prompts, and has the runtime's generator continue them.
local forward = require "serve.forward"
local problem = require "host.problem"
local quantization = require "models.quantization"
local with = require "host.with"

local decode = {}

-- In one pass; a longer prompt takes several.
local PREFILL_TOKENS, LEAST_PREFILL_TOKENS = { cuda = 4096, cpu = 256 }, 256
local FOUR_BITS = { nf4 = true, fp4 = true }

---@class Drawing
---@field temperature number 0 takes the likeliest token
---@field top_k integer 0 is no limit
---@field top_p number
---@field repetition_penalty number
---@field seed integer

---@class Request
---@field drawing? Drawing without it, each prompt ends with its logits
---@field stops integer[]
---@field max_new_tokens integer
---@field context integer the most tokens that the model takes

---@class Sequence
---@field number integer among the prompts
---@field answer integer[] so far
---@field logits number[] without a drawing, the head's outputs
---@field finish? "stop"|"length"

---@param request Request
---@param prompts integer[][]
---@return integer longest prompt
local function check_prompts(request, prompts)
  local longest = 0
  for number, prompt in ipairs(prompts) do
    if #prompt == 0 then
      problem.raise(nil, "the prompt is empty")
    elseif #prompt >= request.context then
      local format = "prompt %d has %d tokens, and leaves no room in the model's %d"
      problem.raise(nil, format, number, #prompt, request.context)
    end
    longest = math.max(longest, #prompt)
  end
  return longest
end

---The weights, with those dequantized on loading that this device multiplies faster as floats.
---@param job Job
---@return Quantized[]? weights none if that changes nothing
local function unpacked_weights(job)
  local weights, stacks, changes = {}, {}, false
  for _, linear in ipairs(job.model.linears) do
    stacks[linear.module] = linear.experts
  end
  for index, weight in ipairs(quantization.resolve(job.model, job.recipe.settings.quant)) do
    local stays = weight.decoded_once or stacks[weight.module]
      or job.device.backend == "cuda" and FOUR_BITS[weight.kind]
    weights[index], changes = stays and weight or with(weight, { decoded_once = true }), changes or not stays
  end
  return changes and weights or nil
end

---@param job Job
---@param request Request
---@param longest integer prompt
---@param places integer the most sequences at a time
---@return table[] choices from the fastest to the smallest
local function shapes_of(job, request, longest, places)
  local place_rows, shapes = math.min(longest + request.max_new_tokens, request.context), {}
  local function add(count, most_tokens)
    local tokens = math.min(count * longest, most_tokens)
    shapes[#shapes + 1] = {
      capacity = { tokens = math.max(count, tokens), targets = 1, segments = count, examples = 1 },
      sampling = { places = count, cache_rows = count * place_rows, prefill_tokens = tokens },
    }
  end
  add(places, PREFILL_TOKENS[job.device.backend])
  while places > 0 do
    add(places, LEAST_PREFILL_TOKENS)
    places = places // 2
  end
  return shapes
end

---@param job Job
---@param session Session
---@param request Request
---@param shapes table[]
---@param remedy string what would take less memory
local function load(job, session, request, shapes, remedy)
  if job.model.scoring and request.drawing then
    problem.raise(job.recipe.where "loss", "this model gives scores, and no text; qlc generate shows them")
  end
  local learning = { evaluate = false, sampling = request.drawing or { scores = true } }
  local function derive(weights)
    return forward.derive(job, { kind = "sft" }, 0, with(learning, { quantized = weights }))
  end
  local unpacked = unpacked_weights(job)
  forward.load(job, session, derive(), shapes, remedy, unpacked and derive(unpacked))
end

---@param session Session
---@param request Request
---@param prompts integer[][]
---@param observe fun(sequence: Sequence)
---@param converses? boolean
local function generate(session, request, prompts, observe, converses)
  local wanted, sequences = {}, {}
  for number, ids in ipairs(prompts) do
    wanted[number] = { ids = ids, max_new_tokens = math.min(request.max_new_tokens, request.context - #ids) }
  end
  local drawing = request.drawing
  local settings = { stops = request.stops, seed = drawing and drawing.seed, converses = converses }
  local is_finite = session:generate(wanted, settings, function(number, token, finish, ...)
    local sequence = sequences[number] or { number = number, answer = {}, logits = { ... } }
    sequence.answer[#sequence.answer + 1], sequence.finish = token, finish
    sequences[number] = not finish and sequence or nil
    observe(sequence)
  end)
  if not is_finite then
    problem.raise(nil, "the %s are not finite; %s", drawing and "logits" or "scores", forward.DIVERGED)
  end
end

---@param job Job
---@param request Request
---@param prompts integer[][]
---@param batch integer the most sequences at a time
---@param observe fun(sequence: Sequence) sees a sequence each time that it has grown
function decode.run(job, request, prompts, batch, observe)
  local session <close> = forward.open(job)
  local shapes = shapes_of(job, request, check_prompts(request, prompts), math.min(batch, #prompts))
  load(job, session, request, shapes, "lower --max-new-tokens")
  generate(session, request, prompts, observe)
end

---Loads the model once, for prompts that come one after another and begin alike.
---@param job Job
---@param session Session
---@param request Request the prompts must be shorter than its context
---@return fun(prompt: integer[], observe: fun(sequence: Sequence)): integer[] answer
function decode.turns(job, session, request)
  load(job, session, request, shapes_of(job, request, request.context, 1), "lower --context")
  return function(prompt, observe)
    local answer
    generate(session, request, { prompt }, function(sequence)
      answer = sequence.answer
      observe(sequence)
    end, true)
    return answer
  end
end

return decode
