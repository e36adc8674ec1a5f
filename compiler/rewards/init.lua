-- Scores answers by a recipe's rewards: its functions, and the programs that the command line names.
local json = require "native.json"
local problem = require "host.problem"
local programs = require "rewards.programs"
local rows = require "data.rows"
local scores = require "recipe.scores"

local rewards = { NO_NOTE = '{"row":{}}' } -- what synthetic examples have

---@class ScoredAnswer: JudgedAnswer
---@field example integer its prompt's position in the split, from 0
---@field prompt_ids integer[]
---@field note string JSON with the `row`, and the `prompt` unless that was given as ids
---@field text string

---@class Scorer
---@field name string
---@field score fun(answers: ScoredAnswer[]): table<integer, number?>
---@field stop? fun(seconds: number)

---Each call gets a row of its own, so that none can change another's.
---@param reward { name: string, score: string }
---@return Scorer
function rewards.of_function(reward)
  local action = scores.find(reward.score)
    or problem.raise(nil, "the plan's code lacks the reward %s; compile it again", reward.name)
  local function score_one(answer)
    local value = action(answer.text, rows.drop_nulls(json.decode(answer.note).row))
    if value ~= nil and not programs.is_reward(value) then
      local found = type(value) == "number" and tostring(value) or "a " .. type(value)
      problem.raise(nil, "its function returned %s, and must return nil or %s", found, programs.EXPECTED)
    end
    return value
  end
  local function score(answers)
    local values = {}
    for index, answer in ipairs(answers) do
      local place = ("the reward %s, on example %d"):format(reward.name, answer.example)
      values[index] = problem.at(place, score_one, answer)
    end
    return values
  end
  return { name = reward.name, score = score }
end

---@param name string
---@param command string
---@param timeout_s number
---@param text_of fun(ids: integer[]): string
---@param columns string[] of all rows. As in a data set of TRL's, one that a row lacks is null there.
---@return Scorer
function rewards.of_program(name, command, timeout_s, text_of, columns)
  local program = programs.start(command, timeout_s)
  local function score(answers)
    local questions = {}
    for index, answer in ipairs(answers) do
      local note = json.decode(answer.note)
      for _, column in ipairs(columns) do
        if note.row[column] == nil then
          note.row[column] = json.null
        end
      end
      local prompt = note.prompt or text_of(answer.prompt_ids)
      questions[index] = { prompt = prompt, answer = answer.text, row = note.row, answer_ids = answer.ids }
    end
    return problem.at(("the reward %s"):format(name), program.ask, program, questions)
  end
  return { name = name, score = score, stop = function(seconds) program.child:stop(seconds) end }
end

---@param scorers Scorer[]
---@param answers ScoredAnswer[] those without `rewards` are given them
function rewards.fill(scorers, answers)
  local open = {}
  for _, answer in ipairs(answers) do
    open[#open + 1] = not answer.rewards and answer or nil
    answer.rewards = answer.rewards or {}
  end
  for _, scorer in ipairs(scorers) do
    for index, value in pairs(scorer.score(open)) do
      open[index].rewards[scorer.name] = value + 0.0
    end
  end
end

return rewards
