-- qlc explain --answer: what a job's reward functions make of an answer to one of its prompts.
local data = require "data"
local graphs = require "native.graph"
local json = require "native.json"
local models = require "models"
local plans = require "plan"
local problem = require "host.problem"
local recipes = require "recipe"
local rewards = require "rewards"
local tokens = require "native.tokens"

local trial = {}

---@param path string of a recipe or a plan
---@param overrides string[]
---@return table loss its settings
---@return fun(): string? first_note of the first example that is trained
local function open(path, overrides)
  if plans.is_plan(path, overrides) then
    local manifest = graphs.read_plan(path)
    if (manifest.rollout or {}).code then
      problem.at(path, recipes.revive, manifest.rollout.code)
    end
    return manifest.recipe.loss, function()
      return tokens.read(path .. ".tokens", "train", 1)[1].note
    end
  end
  local recipe = recipes.load(path, overrides)
  return recipe.settings.loss, function()
    local model, note = models.open(recipe), nil
    data.prepare(recipe, model.source, model:text_settings(), nil, function(example, origin)
      note = note or origin.split == "train" and example.note or nil
    end)
    return note
  end
end

---@param path string
---@param overrides string[]
---@param text string the answer
---@param row? string JSON, in place of the first row
---@return { row: table, answer: string, rewards: table<string, any> } trial of the functions alone
function trial.run(path, overrides, text, row)
  local loss, first_note = open(path, overrides)
  local given, scorers, names = row and json.decode(row), {}, {}
  for _, reward in ipairs(loss.rewards or {}) do
    names[#names + 1] = reward.score and reward.name
  end
  if not names[1] then
    error(problem.new(path .. ": --answer tries reward functions, and this job has none", problem.USAGE))
  elseif not utf8.len(text) or row and (type(given) ~= "table" or json.is_array(given)) then
    error(problem.new([[--answer takes UTF-8 text, and --row JSON like '{"result": "4"}']], problem.USAGE))
  end
  local note = row and json.encode { row = given } or first_note() or rewards.NO_NOTE
  local answer = { example = 0, text = text, note = note }
  for _, reward in ipairs(loss.rewards) do
    scorers[#scorers + 1] = reward.score and rewards.of_function(reward)
  end
  rewards.fill(scorers, { answer })
  for _, name in ipairs(names) do
    answer.rewards[name] = answer.rewards[name] or json.null
  end
  return { row = json.decode(note).row, answer = text, rewards = json.object(answer.rewards, names) }
end

---@param result table of `run`
---@return string
function trial.describe(result)
  local lines = { "Row:    " .. json.encode(result.row), "Answer: " .. json.encode(result.answer) }
  for _, name in ipairs(json.keys(result.rewards)) do
    local value = result.rewards[name]
    lines[#lines + 1] = ("  %s = %s"):format(name, value == json.null and "nil" or ("%.6g"):format(value))
  end
  return table.concat(lines, "\n") .. "\n"
end

return trial
