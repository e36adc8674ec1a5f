-- qlc judge: the process that qlrun starts for a plan that samples. It reads a line with a batch's answers,
-- logs them, and writes one with their fields and the batch's metrics. Users never call it.
local files = require "native.files"
local graphs = require "native.graph"
local hub = require "hub"
local json = require "native.json"
local losses = require "losses"
local problem = require "host.problem"
local recipes = require "recipe"
local rewards = require "rewards"
local samples = require "rewards.samples"
local system = require "native.system"
local tokenizer_files = require "job.tokenizer_files"
local vocabularies = require "text.vocabulary"

local LEAVING_S = 2 -- that a program has for ending by itself
local IDLE_STEPS = 5 -- in a row without any advantage to train, which are worth a warning

---@param path string of the plan
---@param manifest table
---@param given? string a folder, which may hold the weights alone
---@return Source
local function source_of(path, manifest, given)
  local model = manifest.model
  local has_tokenizer = given and files.exists(files.join(given, "tokenizer.json"))
  local folder = has_tokenizer and given or model.folder and files.join(files.folder(path), model.folder)
  return hub.locate(folder and { folder = folder } or { id = model.id, revision = model.commit }, path)
end

---Special tokens are left out, and so are rows of the head that no token has. Without a tokenizer, ids are
---their own words.
---@param path string
---@param manifest table
---@param given? string
---@return fun(ids: integer[]): string
---@return integer? pad
local function open_reader(path, manifest, given)
  if not manifest.rollout.has_tokenizer then
    return function(ids)
      return table.concat(ids, " ")
    end
  end
  local source, template = source_of(path, manifest, given), manifest.recipe.model.chat_template
  tokenizer_files.require_same(manifest.learning, source)
  local vocabulary = vocabularies.open(source, { vocab_size = 0 }, template)
  local tokenizer = vocabulary.tokenizer
  return function(ids)
    local spoken = {}
    for _, id in ipairs(ids) do
      spoken[#spoken + 1] = tokenizer:token(id) and not tokenizer:is_special(id) and id or nil
    end
    return tokenizer:decode(spoken)
  end, vocabulary:special_id "pad_token"
end

---@param request table
---@param text_of fun(ids: integer[]): string
---@param pad? integer as in TRL, an answer that ends with it was not cut off
---@return ScoredAnswer[]
local function answers_of(request, text_of, pad)
  local answers = {}
  for _, prompt in ipairs(request.prompts) do
    for _, answer in ipairs(prompt.answers) do
      answers[#answers + 1] = {
        example = prompt.example, prompt_ids = prompt.ids, ids = answer.ids,
        cut_off = answer.cut_off and answer.ids[#answer.ids] ~= pad,
        note = prompt.note ~= "" and prompt.note or rewards.NO_NOTE,
        text = text_of(table.move(answer.ids, 1, #answer.ids - (answer.cut_off and 0 or 1), 1, {})),
      }
    end
  end
  return answers
end

---@param reply table
local function send(reply)
  io.stdout:write(json.encode(reply), "\n"):flush()
end

---Warns, once, of rewards that teach nothing.
---@return fun(request: table, verdicts: Verdict[], metrics: table<string, number>)
local function warner()
  local idle_steps, has_warned, idleness = 0, false, nil
  return function(request, verdicts, metrics)
    idle_steps = idle_steps + (request.evaluation and 0 or 1)
    for _, verdict in ipairs(request.evaluation and {} or verdicts) do
      if verdict.untrained then
        idleness = "answers are cut off at max_new_tokens and masked, or score alike"
      elseif verdict.advantage ~= 0 then
        idle_steps = 0
      end
    end
    idleness = idle_steps > 0 and (idleness or "each prompt's answers score alike") or nil
    local cause = not metrics.reward and "all rewards are nil"
      or idle_steps == IDLE_STEPS and ("for %d steps, %s"):format(IDLE_STEPS, idleness)
    if cause and not has_warned then
      has_warned = true
      system.notify(("step %d: warning: %s, and so teach nothing"):format(request.step, cause))
    end
  end
end

---@param options table<string, any>
---@param path string
---@param scorers Scorer[] receives them as they start
local function serve(options, path, scorers)
  local manifest, commands, names, logs = graphs.read_plan(path), {}, {}, {}
  local settings, text_of, pad = manifest.recipe.loss, open_reader(path, manifest, options.model)
  if manifest.rollout.code then
    problem.at(path, recipes.revive, manifest.rollout.code)
  end
  for _, assignment in ipairs(options.reward) do
    commands[assignment:match "^[^=]*"] = assignment:match "=(.*)"
  end
  local columns = manifest.rollout.columns or {}
  for index, reward in ipairs(manifest.rollout.rewards) do
    names[index] = reward.name
    scorers[index] = reward.score and rewards.of_function(reward)
      or rewards.of_program(reward.name, commands[reward.name], options.timeout_s, text_of, columns)
  end
  send { ready = true }
  local warn, judge = warner(), losses.find(settings).judge
  for line in io.stdin:lines() do
    local request = assert(json.decode(line))
    local name = request.evaluation and samples.EVALUATION or samples.TRAINING
    local answers = answers_of(request, text_of, pad)
    logs[name] = logs[name] or samples.open(files.join(options.output, name), request.step)
    local is_logged = logs[name]:recall(request.step, answers, names)
    rewards.fill(scorers, answers)
    local reply = json.object {}
    if judge then
      reply.answers, reply.metrics = judge(answers, settings)
      warn(request, reply.answers, reply.metrics)
    end
    if not is_logged then
      logs[name]:write(request.step, answers, reply.answers, names)
    end
    send(reply)
  end
end

---@type Command
return {
  summary = "judge a run's sampled answers, for qlrun",
  operands = { "PLAN" },
  flags = {
    { name = "--output", value = "DIR", help = "the run's" },
    { name = "--model", value = "DIR", help = "where the run reads the model" },
    { name = "--reward", value = "NAME=COMMAND", repeats = true, help = "a reward's program" },
    { name = "--timeout", value = "SECONDS", help = "that a program may take over one reply" },
  },
  run = function(options, path)
    options.timeout_s = tonumber(options.timeout or "")
    if not (options.output and options.timeout_s) then
      error(problem.new("qlc judge is for qlrun to call", problem.USAGE))
    end
    local scorers = {}
    local ok, cause = xpcall(serve, debug.traceback, options, path, scorers)
    if not ok and not problem.is(cause) then
      error(cause, 0)
    elseif not ok then
      local message = assert(cause).message -- a function's own may end inside a character
      send { error = utf8.len(message) and message or message:gsub("[\128-\255]", "?") }
    end
    for _, scorer in ipairs(scorers) do
      if scorer.stop then
        scorer.stop(ok and LEAVING_S or 0)
      end
    end
  end,
}
