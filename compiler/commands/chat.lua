-- qlc chat: a conversation in the terminal. Each line is a message, and the model stays loaded between them.
local answers = require "serve.answers"
local decode = require "serve.decode"
local files = require "native.files"
local flags = require "serve.flags"
local forward = require "serve.forward"
local json = require "native.json"
local messages = require "data.messages"
local omissions = require "text.chat.omissions"
local open_trained = require "serve.trained"
local problem = require "host.problem"
local rows = require "data.rows"
local speeches = require "serve.speech"
local subjects = require "serve.subject"
local system = require "native.system"

local CONTEXT, MAX_TOOLS_BYTES, STANDARD_INPUT = 4096, 16 << 20, 0
local GREETING = "type a message. /tool TEXT gives a tool's result, /reset starts over, and Ctrl-D ends"

---@type Flag[]
local FLAGS = {
  { name = "--system", value = "TEXT", help = "a system message to begin with" },
  { name = "--tools", value = "FILE", help = "offer the model these tools: a JSON list, like a row's" },
  { name = "--context", value = "N", help = ("the longest conversation, in tokens (%d)"):format(CONTEXT) },
}

---@param path string
---@return table[]
local function read_tools(path)
  local tools, mistake = json.decode((files.read(path, MAX_TOOLS_BYTES):gsub("^\u{FEFF}", "")))
  local is_sound = json.is_array(tools) and #tools > 0
  for _, tool in ipairs(is_sound and tools or {}) do
    is_sound = is_sound and rows.is_object(tool)
  end
  return is_sound and tools
    or problem.raise(path, "%s", mistake or "expected a JSON list, with an object for each tool")
end

---Refuses a conversation that would not reach the model whole, or that leaves no room for an answer.
---@param chat Chat
---@param turns table[]
---@param extras Extras
---@param context integer
---@return integer[] ids
local function prompt_of(chat, turns, extras, context)
  for _, turn in ipairs(turns) do
    if not utf8.len(turn.content) then
      problem.raise(nil, "the %s message is not valid UTF-8", turn.role)
    end
  end
  local style = chat:style(extras)
  local layout = style:prompt(turns, extras)
  local part = omissions.find(layout, turns, style)
  if part and turns[part.message].role ~= "assistant" then
    problem.raise(nil, "the chat template leaves out a message of the role %s", turns[part.message].role)
  end
  local ids = chat.vocabulary:encode(layout.text, nil, false, layout.literals).ids
  local format = "the conversation has %d tokens, and --context or the model allows %d, with the answer"
  return #ids < context and ids or problem.raise(nil, format, #ids, context)
end

---@param chat Chat
---@param opening table[] messages
---@param extras Extras
---@param context integer
local function check_opening(chat, opening, extras, context)
  local turns = { table.unpack(opening) }
  turns[#turns + 1] = messages.new("user", "?")
  local offered = table.concat(prompt_of(chat, turns, extras, context), " ")
  if extras.tools and offered == table.concat(chat:prompt(turns, { options = extras.options }), " ") then
    problem.raise("--tools", "the chat template does not write tools")
  end
end

---@return fun(): string? lines that are not blank
local function typed_lines()
  local is_terminal = system.is_terminal(STANDARD_INPUT)
  if is_terminal then
    system.notify(GREETING)
  end
  return function()
    local line
    repeat
      io.stderr:write(is_terminal and "> " or "")
      line = io.read()
    until not line or line:find "%S"
    io.stderr:write(is_terminal and not line and "\n" or "")
    return line and (line:gsub("^\u{FEFF}", ""):gsub("\r$", ""))
  end
end

---A message that is refused is forgotten, and the conversation goes on.
---@param opening table[] messages
---@param encode fun(turns: table[]): integer[]
---@param reply fun(prompt: integer[]): string
---@return integer? status
local function converse(opening, encode, reply)
  local turns, status = { table.unpack(opening) }, nil
  for line in typed_lines() do
    if line:find "^/reset%s*$" then
      turns = { table.unpack(opening) }
    else
      local result = line:match "^/tool%s+(.*)"
      turns[#turns + 1] = messages.new(result and "tool" or "user", result or line)
      local is_sound, prompt = pcall(encode, turns)
      if is_sound then
        turns[#turns + 1] = messages.new("assistant", reply(prompt))
      else
        local refusal = problem.is(prompt) and prompt --[[@as Problem]] or error(prompt, 0)
        system.notify(refusal.message .. "; that message was dropped, and /reset starts over")
        turns[#turns], status = nil, problem.FAILED
      end
    end
  end
  return status
end

---@type Command
return {
  summary = "talk with a trained adapter or the base model, for several turns",
  operands = { "RECIPE_OR_PLAN" },
  flags = flags.joined(FLAGS, answers.FLAGS, subjects.FLAGS, forward.FLAGS),
  run = function(options, path)
    answers.read_options(options)
    local context = flags.read(options, "context", { kind = "integer", min = 2, max = 1 << 20 }) or CONTEXT
    local extras = { tools = options.tools and read_tools(options.tools), options = options.kwargs }
    local job = open_trained(subjects.open(path, options, forward.overrides(options)))
    local speech = speeches.open(job)
    local chat = speech.chat
      or problem.raise(job.recipe.where "model", "it has no chat template; qlc generate continues plain text")
    local request = answers.request(speech, options)
    request.context = math.min(request.context, context)
    local opening = { options.system and messages.new("system", options.system) }
    check_opening(chat, opening, extras, request.context)

    local session <close> = forward.open(job)
    local answer = decode.turns(job, session, request)
    return converse(opening, function(turns)
      return prompt_of(chat, turns, extras, request.context)
    end, function(prompt)
      return speech:answer(answer(prompt, answers.text_writer(speech)))
    end)
  end,
}
