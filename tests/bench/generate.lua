-- Times decoding with a recipe's model and new adapters, as qlc generate runs it, in waves of answers that
-- never stop early. Each wave prints a JSON line, whose seconds leave out the prompts. One pass is profiled.
-- usage: generate_tool generate.lua RECIPE BATCH PROMPT_TOKENS NEW_TOKENS WAVES [SETTING...]
-- luacheck: read globals clocks begin_profile print_profile
local decode = require "serve.decode"
local forward = require "serve.forward"
local jobs = require "job"
local json = require "native.json"
local recipes = require "recipe"

local arguments = { ... }
local batch, length = math.tointeger(arguments[2]), math.tointeger(arguments[3])
local new_tokens, waves = math.tointeger(arguments[4]), math.tointeger(arguments[5])
local job = jobs.open(recipes.load(arguments[1], { table.unpack(arguments, 6) }))
local UNTIMED = 3 -- tokens of each answer, which leave the profile out

for _, adapter in ipairs(job.adapters) do
  adapter.trainable = false
end

local open, session = forward.open, nil
function forward.open(...)
  session = open(...)
  return session
end

local prompts = {}
math.randomseed(0)
for number = 1, batch * waves do
  prompts[number] = {}
  for position = 1, length do
    prompts[number][position] = math.random(0, job.model.vocabulary - 1)
  end
end

local request = {
  drawing = { temperature = 1, top_k = 0, top_p = 1, repetition_penalty = 1, seed = 0 },
  stops = {}, max_new_tokens = new_tokens + UNTIMED, context = math.maxinteger,
}
local began_s, had_waited_s
decode.run(job, request, prompts, batch, function(sequence)
  local count = sequence.number % batch == 0 and #sequence.answer
  if sequence.number == batch and count == 1 then
    begin_profile(session)
  elseif sequence.number == batch and count == 2 then
    print_profile(session, job.device.flops_per_s, job.device.bytes_per_s)
  elseif count == UNTIMED then
    began_s, had_waited_s = clocks(session)
  elseif count and sequence.finish then
    local now_s, waited_s = clocks(session)
    local seconds = now_s - began_s
    print(json.encode {
      seconds = seconds, tokens_per_s = math.floor(batch * new_tokens / seconds),
      host_share = 1 - (waited_s - had_waited_s) / seconds,
    })
    io.stdout:flush()
  end
end)
