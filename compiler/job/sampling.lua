-- What a loss that samples asks of the generator, and the tokens at which an answer ends.
local chats = require "text.chat"
local configs = require "models.config"
local losses = require "losses"
local problem = require "host.problem"

local sampling = {}

---The template's end-of-turn token. A template whose turns cannot be told apart has none, and EOS must do.
---@param chat Chat
---@return integer?
local function end_of_turn(chat)
  local frame = chat:style({}).frame
  local ending = frame and chat.vocabulary:added_in(frame.last_ending)[1]
  return ending and chat.vocabulary.tokenizer:id(ending.text)
end

---@class Endings
---@field generation Config generation_config.json, which may be empty
---@field stops table<integer, true>
---@field turn_end? integer the one of them that the template writes after an answer

---@param job Job
---@param vocabulary? Vocabulary
---@param chat? Chat
---@param bare? boolean leaves out generation_config.json
---@return Endings
function sampling.endings(job, vocabulary, chat, bare)
  local config, path = job.model.config, not bare and job.model.source:file "generation_config.json"
  local generation, stops = path and configs.read(path) or config:section "generation_config", {}
  local file = generation:get "eos_token_id" and generation or config
  local given = file:get "eos_token_id"
  for _, id in ipairs(math.type(given) and { given } or file:list("eos_token_id", "integer") or {}) do
    stops[id] = true
  end
  local turn_end = chat and end_of_turn(chat)
  for _, id in pairs { vocabulary and vocabulary:special_id "eos_token", turn_end } do
    stops[id] = true
  end
  return { generation = generation, stops = stops, turn_end = turn_end }
end

---@param stops table<integer, true>
---@return integer[] ids rising
function sampling.stop_list(stops)
  local ids = {}
  for id in pairs(stops) do
    ids[#ids + 1] = id
  end
  table.sort(ids)
  return ids
end

---Answers to synthetic prompts all run to their limit.
---@param job Job
---@return integer[]
local function stops_of(job)
  local source = job.model.source
  if job.data_is_assumed or job.recipe.settings.data.kind == "synthetic" then
    return {}
  end
  local vocabulary = source:file "tokenizer.json" and job.tables.vocabulary() or nil
  local chat = vocabulary and chats.find(job.recipe, source, vocabulary)
  return sampling.stop_list(sampling.endings(job, vocabulary, chat).stops)
end

---@param data Summary
---@return integer
local function longest_prompt(data)
  local longest = 0
  for _, split in ipairs { data.train, data.eval } do
    for index, length in ipairs(split.lengths) do
      longest = math.max(longest, math.min(length, (split.prompts or {})[index] or length))
    end
  end
  return longest
end

---@class JobSampling: LossSampling
---@field stops integer[]
---@field longest_prompt integer

---@param job Job with its data
---@return JobSampling? sampling none unless its loss samples
function sampling.of(job)
  local wanted = not job.sampling and losses.find(job.recipe.settings.loss).sampling
  if not wanted then
    return job.sampling
  end
  local longest, positions = longest_prompt(job.data), job.model.max_length
  if wanted.share and longest == 1 and job.recipe.settings.data.kind ~= "synthetic" then
    local cause = 'on_policy has the student answer prompts, but plain text and on = "all" leave none'
    problem.raise(job.recipe.where "loss.on_policy", cause)
  elseif positions and not job.data_is_assumed and longest + wanted.max_new_tokens > positions then
    local format = "a prompt has %d tokens, and with %d new ones it would pass the model's %d positions"
    problem.raise(job.recipe.where "loss.max_new_tokens", format, longest, wanted.max_new_tokens, positions)
  end
  job.sampling = {
    group = wanted.group, max_new_tokens = wanted.max_new_tokens, temperature = wanted.temperature,
    stops = stops_of(job), longest_prompt = longest,
  }
  return job.sampling
end

return sampling
