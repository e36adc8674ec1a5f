-- A subject's prepared examples: those beside its plan, or its recipe's, prepared into a temporary file.
local files = require "native.files"
local jobs = require "job"
local problem = require "host.problem"
local summaries = require "data.summary"
local tokens = require "native.tokens"

local examples = {}

---@param subject Subject
---@param path string
local function check_plans_tokens(subject, path)
  if not files.exists(path) then
    problem.raise(path, "the plan's token file is missing; copy it too, or name it with --tokens")
  elseif tokens.read_hash(path) ~= subject.manifest.tokens.hash then
    local format = "these are not the tokens that %s was compiled with; compile it again"
    problem.raise(path, format, subject.trained.file)
  end
end

---Calls `action` with the path of the token file, which may be gone afterwards.
---@param subject Subject
---@param job Job
---@param action fun(path: string): any?
---@return any
function examples.with_file(subject, job, action)
  if subject.tokens_path then
    check_plans_tokens(subject, subject.tokens_path)
    return action(subject.tokens_path)
  end
  local path = os.tmpname()
  local _ <close> = setmetatable({}, { __close = function() os.remove(path) end })
  jobs.prepare_data(job, path)
  return (action(path))
end

---@param path string
---@param split "train"|"eval"
---@param limit integer how many examples to give
---@param place string the recipe's data
---@return Example[]
---@return SplitSize
function examples.read(path, split, limit, place)
  local first, size = tokens.read(path, split, limit)
  if size.examples == 0 then
    problem.raise(place, "there are no evaluation rows; give the data a holdout or an eval file")
  end
  return first, size
end

---The last stretch of trained tokens is the answer, and all before it the prompt. A pair's answer is the
---chosen one, and an example that is trained whole is cut in the middle. One with no target is all prompt.
---@param example Example
---@return integer[] prompt
---@return integer[] answer
function examples.split(example)
  local segments, last = assert(example.segments), #example.ids
  local first
  if #segments > 1 then
    first, last = segments[1] + 1, segments[1] + segments[2]
  elseif not summaries.has_target(example.labels) then
    first = last + 1
  else
    while last > 2 and example.labels[last] == tokens.IGNORED do
      last = last - 1
    end
    first = last
    while first > 2 and example.labels[first - 1] ~= tokens.IGNORED do
      first = first - 1
    end
    first = first > 2 and first or last // 2 + 1
  end
  return table.move(example.ids, 1, first - 1, 1, {}), table.move(example.ids, first, last, 1, {})
end

return examples
