-- A model's side of a conversation: how a prompt becomes tokens, where an answer ends, and how it reads.
local chats = require "text.chat"
local problem = require "host.problem"
local sampling = require "job.sampling"
local with = require "host.with"

local speech = {}

---@class Speech: Endings
---@field vocabulary Vocabulary
---@field chat? Chat
---@field context? integer the most tokens that the model takes
local Speech = {}
Speech.__index = Speech

---@param job Job
---@param bare? boolean leaves out generation_config.json, which only a plan that samples reads
---@return Speech
function speech.open(job, bare)
  local config, vocabulary = job.model.config, job.tables.vocabulary()
  local chat = chats.find(job.recipe, job.model.source, vocabulary)
  local text = config:get "text_config" and config:section "text_config" or config
  return setmetatable(with(sampling.endings(job, vocabulary, chat, bare), {
    vocabulary = vocabulary, chat = chat,
    context = job.model.max_length or math.tointeger(text:get "max_position_embeddings"),
  }), Speech)
end

---For what is only written about a model, which must not fail on a tokenizer or template that was never used.
---@param job Job
---@param bare? boolean
---@return Speech? speech none without a chat template that can be read, or a token to stop at
function speech.of_chat(job, bare)
  local opened, result = pcall(speech.open, job, bare)
  if not opened then
    return not problem.is(result) and error(result, 0) or nil
  end
  return result.chat and next(result.stops) and result or nil
end

---@return integer[] ids rising
function Speech:stop_list()
  return sampling.stop_list(self.stops)
end

---@param text string
---@param system? string
---@param raw? boolean
---@param options? table chat_template_kwargs
---@return integer[] ids
function Speech:prompt(text, system, raw, options)
  if not utf8.len(text .. (system or "")) then
    problem.raise(nil, "the prompt is not valid UTF-8")
  elseif raw or not self.chat then
    return system and problem.raise("--system", "a system message needs a chat template")
      or options and problem.raise("--chat-template-kwargs", "these need a chat template")
      or self.vocabulary:encode(text, nil, true).ids
  end
  local turns = { { role = "user", content = text } }
  if system then
    table.insert(turns, 1, { role = "system", content = system })
  end
  return self.chat:prompt(turns, { options = options })
end

---A model may have more rows than its tokenizer has tokens, and those read as nothing.
---@param ids integer[]
---@return string
function Speech:text(ids)
  local tokenizer, known = self.vocabulary.tokenizer, {}
  for _, id in ipairs(ids) do
    known[#known + 1] = tokenizer:token(id) and id or nil
  end
  return tokenizer:decode(known)
end

---The words up to the first stop.
---@param ids integer[]
---@return string
function Speech:answer(ids)
  local length = 0
  while ids[length + 1] and not self.stops[ids[length + 1]] do
    length = length + 1
  end
  return self:text(table.move(ids, 1, length, 1, {}))
end

return speech
