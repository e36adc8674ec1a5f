-- A program that gives rewards. It reads a JSON line for each answer, and writes one, in any order.
local children = require "native.child"
local json = require "native.json"
local problem = require "host.problem"
local with = require "host.with"

local programs = { EXPECTED = "a number from -1e15 to 1e15" }

local LARGEST_REWARD = 1e15 -- its square still fits a gradient's norm
local MOST_LINE_BYTES, MOST_SHOWN_BYTES = 1 << 20, 200
local KEYS = { "id", "prompt", "answer", "row", "answer_ids" }

---@class RewardProgram
---@field child Child
---@field timeout_s number
---@field asked integer answers so far, which gives each its id
local Program = {}
Program.__index = Program

---@param value any
---@return boolean
function programs.is_reward(value)
  return type(value) == "number" and math.abs(value + 0.0) <= LARGEST_REWARD
end

---@param line string
---@param awaited table<integer, integer> by id
---@return integer id
---@return number? reward
function programs.read_reply(line, awaited)
  local reply = json.decode(line, true)
  local is_object = type(reply) == "table" and not json.is_array(reply)
  local id = is_object and type(reply.id) == "number" and math.tointeger(reply.id)
  local mistake = not is_object and 'it is no JSON like {"id": 1, "reward": 0.5}; send other output to stderr'
    or not awaited[id] and "no answer with that id awaits a reward"
    or reply.reward ~= json.null and not programs.is_reward(reply.reward)
      and "the reward must be null or " .. programs.EXPECTED
  if mistake then
    local shown = line:gsub("\r?\n$", ""):sub(1, MOST_SHOWN_BYTES):gsub("[^ -~]", "?")
    problem.raise(nil, "its program wrote '%s', but %s", shown, mistake)
  end
  return id --[[@as integer]], reply.reward ~= json.null and reply.reward or nil
end

---@param questions { prompt: any, answer: string, row: table, answer_ids: integer[] }[]
---@return table<integer, number?> rewards by their positions
function Program:ask(questions)
  local awaited, values = {}, {}
  for index, question in ipairs(questions) do
    self.asked = self.asked + 1
    awaited[self.asked] = index
    self.child:send(json.encode(json.object(with(question, { id = self.asked }), KEYS)) .. "\n")
  end
  for left = #questions, 1, -1 do
    local line, cause = self.child:read(self.timeout_s, MOST_LINE_BYTES)
    if not line then
      problem.raise(nil, "its program %s", cause)
    elseif line == "" then
      local format = "its program gave no reply for %d seconds, with %d of %d awaited. It must flush each "
        .. "line, and not wait for the end of its input; --timeout allows longer"
      problem.raise(nil, format, self.timeout_s, left, #questions)
    end
    local id, value = programs.read_reply(line --[[@as string]], awaited)
    values[awaited[id]], awaited[id] = value, nil
  end
  return values
end

---@param command string for the shell
---@param timeout_s integer that it may take over one reply
---@return RewardProgram
function programs.start(command, timeout_s)
  return setmetatable({ child = children.start(command), timeout_s = timeout_s, asked = 0 }, Program)
end

return programs
