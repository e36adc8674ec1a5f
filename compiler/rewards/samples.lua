-- A file with a line for each sampled answer. A resumed run samples the same answers again, so the lines
-- beyond its checkpoint stay for as long as they agree, and their rewards serve once more.
local files = require "native.files"
local flat = require "host.flat"
local json = require "native.json"
local problem = require "host.problem"
local programs = require "rewards.programs"

local samples = { TRAINING = "samples.jsonl", EVALUATION = "eval_samples.jsonl" }

local KEYS = { "step", "example", "prompt_ids", "answer_ids", "answer", "rewards", "advantage" }

---@class SampleFile
---@field path string
---@field stream file*
---@field offset integer where the step at hand begins
local File = {}
File.__index = File

---@param line string with its newline
---@return integer? step nil for a line that was cut short
function samples.step_of(line)
  return line:sub(-1) == "\n" and math.tointeger(tonumber(line:match '^{"step": ?(%d+),')) or nil
end

---@param path string
---@param step integer the first that this process will judge
---@return SampleFile
function samples.open(path, step)
  local stream, cause = io.open(path, "a+")
  local file = { path = path, stream = stream or problem.raise(nil, "%s", cause), offset = 0 }
  for line in file.stream:lines "L" do
    local own = samples.step_of(line)
    if own and own >= step then
      break
    end
    file.offset = own and file.stream:seek() or file.offset
  end
  return setmetatable(file, File)
end

---@param line? string
---@param step integer
---@param answer ScoredAnswer
---@param names string[]
---@return table<string, number>? rewards if the line is that answer's
function samples.rewards_in(line, step, answer, names)
  local held, rewards = line and samples.step_of(line) == step and json.decode(line), {}
  if not (held and held.example == answer.example and flat.equal(held.answer_ids, answer.ids)
      and type(held.rewards) == "table") then
    return nil
  end
  for _, name in ipairs(names) do
    local value = held.rewards[name]
    if value ~= json.null and not programs.is_reward(value) then
      return nil
    end
    rewards[name] = value ~= json.null and value + 0.0 or nil
  end
  return rewards
end

---@param step integer
---@param answers ScoredAnswer[] those that the file holds are given their `rewards`
---@param names string[] of the rewards
---@return boolean holds_all and then the step is done with
function File:recall(step, answers, names)
  local holds_all = true
  self.stream:seek("set", self.offset)
  for _, answer in ipairs(answers) do
    local held = samples.rewards_in(self.stream:read "L", step, answer, names)
    answer.rewards, holds_all = held or answer.rewards, holds_all and held ~= nil
  end
  self.offset = holds_all and self.stream:seek() or self.offset
  return holds_all
end

---Takes the place of whatever follows the last step.
---@param step integer
---@param answers ScoredAnswer[]
---@param verdicts? Verdict[] none unless the loss judges its answers
---@param names string[]
function File:write(step, answers, verdicts, names)
  local lines = {}
  for index, answer in ipairs(answers) do
    local rewards = {}
    for _, name in ipairs(names) do
      rewards[name] = answer.rewards[name] or json.null
    end
    lines[index] = json.encode(json.object({
      step = step, example = answer.example, prompt_ids = answer.prompt_ids, answer_ids = answer.ids,
      answer = answer.text, rewards = json.object(rewards, names),
      advantage = verdicts and verdicts[index].advantage,
    }, KEYS)) .. "\n"
  end
  local function check(ok, cause)
    return ok or problem.raise(self.path, "%s", cause)
  end
  local text = table.concat(lines)
  check(files.truncate(self.stream, self.offset))
  check(self.stream:seek "end")
  check(self.stream:write(text))
  check(files.sync(self.stream))
  self.offset = self.offset + #text
end

return samples
