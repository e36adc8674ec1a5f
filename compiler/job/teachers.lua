-- A loss's teacher: a second model, which reads the student's tokens and is never trained.
local json = require "native.json"
local lengths = require "data.lengths"
local models = require "models"
local problem = require "host.problem"
local quantization = require "models.quantization"
local rollouts = require "job.rollouts"
local vocabularies = require "text.vocabulary"
local with = require "host.with"

local teachers = {}

local SAME_TOKENS = "a teacher must have the student's tokens under the same ids"

---@param token? string
---@return string
local function shown(token)
  return token and json.encode(token) or "no token"
end

---@param student Tokenizer
---@param teacher Tokenizer
local function require_same_tokens(student, teacher)
  for id = 0, math.max(student:size(), teacher:size()) - 1 do
    local ours, theirs = student:token(id), teacher:token(id)
    if ours ~= theirs then
      local format = "%s, but %d is %s to the student and %s to the teacher"
      problem.raise(nil, format, SAME_TOKENS, id, shown(ours), shown(theirs))
    end
  end
end

---A student without a tokenizer trains on ids, of which only the number can be compared.
---@param job Job
---@param teacher Model
local function check_vocabulary(job, teacher)
  local student = job.model
  if teacher.random and not teacher.source:file "tokenizer.json" then
    return
  elseif student.source:file "tokenizer.json" then
    local theirs = vocabularies.open(teacher.source, teacher:text_settings())
    require_same_tokens(job.tables.vocabulary().tokenizer, theirs.tokenizer)
  elseif student.vocabulary ~= teacher.vocabulary and not student.random then
    local format = "%s, but it has %d, and the student has %d and no tokenizer.json to compare"
    problem.raise(nil, format, SAME_TOKENS, teacher.vocabulary, student.vocabulary)
  end
end

---Gives the job's model its teacher, if the loss has one. Whatever only uses the adapters needs none.
---@param job Job
function teachers.open(job)
  local recipe = job.recipe
  if not recipe.settings.loss.teacher then
    return
  end
  local teacher = models.open(with(recipe, {
    settings = { model = recipe.settings.loss.teacher, loss = { kind = "sft" } },
    where = function(key)
      return recipe.where((key:gsub("^model", "loss.teacher")))
    end,
  }))
  problem.at(recipe.where "loss.teacher", check_vocabulary, job, teacher)
  job.model.teacher = teacher
end

---The limits that the student's own config puts on the examples hold for the teacher's too.
---@param job Job
function teachers.check_lengths(job)
  local teacher, data, allowed = job.model.teacher, job.recipe.settings.data, 0
  if not teacher then
    return
  end
  teacher:check_lengths(job.recipe, job.data, "teacher")
  local answered = rollouts.workload(job).longest
  if answered > (teacher.max_length or answered) then
    local format = "with its answer an example may have %d tokens, but the teacher has only %d positions"
    problem.raise(job.recipe.where "loss.max_new_tokens", format, answered, teacher.max_length)
  end
  for _, source in ipairs(data.sources or { data }) do
    allowed = math.max(allowed, source.length or lengths.rule(source, teacher.config.values).max_length)
  end
  if job.data.longest > allowed then
    local format = "an example has %d tokens, but the teacher's context is %d; set max_length"
    problem.raise(job.recipe.where "data", format, job.data.longest, allowed)
  end
end

---@param job Job
---@return Quantized[] weights of the model and of its teacher, as a graph names them
function teachers.with_quantized(job)
  local settings, teacher = job.recipe.settings, job.model.teacher
  local own = quantization.resolve(job.model, settings.quant)
  local all = table.move(own, 1, #own, 1, {})
  for _, weight in ipairs(teacher and quantization.resolve(teacher, settings.loss.teacher_quant) or {}) do
    all[#all + 1] = with(weight, { module = models.TEACHER_PREFIX .. weight.module })
  end
  return all
end

return teachers
