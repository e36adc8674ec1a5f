-- qlc eval: the recipe's loss and metrics on its evaluation rows.
local counted = require("data.summary").counted
local examples = require "serve.examples"
local flags = require "serve.flags"
local forward = require "serve.forward"
local jobs = require "job"
local json = require "native.json"
local losses = require "losses"
local open_trained = require "serve.trained"
local problem = require "host.problem"
local provenance = require "serve.provenance"
local sessions = require "native.session"
local subjects = require "serve.subject"
local system = require "native.system"

local TOKENS = { cuda = 8192, cpu = 1024 } -- in a micro-batch, if its examples are no longer
local HEAD_ROWS, LEAST_HEAD_ROWS, MOST_CHUNKS = { cuda = 1024, cpu = 256 }, 32, 64
local FLAGS = {
  { name = "--json", help = "write one line of JSON" },
  { name = "--teacher", value = "DIR", help = "read a distillation's teacher from here" },
}

---@param job Job
---@param size SplitSize
---@return table[] choices
local function shapes_of(job, size)
  local function shape(tokens, head_rows, mlp_chunks)
    local most = math.min(size.examples, tokens)
    local segments = math.min(#losses.find(job.recipe.settings.loss).segments * most, tokens)
    return {
      capacity = { tokens = tokens, targets = tokens, segments = segments, examples = most },
      head_rows = math.max(head_rows, math.ceil(tokens / MOST_CHUNKS)),
      mlp_rows = math.ceil(tokens / mlp_chunks),
    }
  end
  local backend = job.device.backend
  local tokens = math.max(size.longest, math.min(size.tokens, TOKENS[backend]))
  return { shape(tokens, HEAD_ROWS[backend], 1), shape(size.longest, LEAST_HEAD_ROWS, 8) }
end

---@param job Job
---@param graph Graph
---@param size SplitSize
---@param action fun(session: Session): any
---@return any
local function when_loaded(job, graph, size, action)
  local session <close> = forward.open(job)
  forward.load(job, session, graph, shapes_of(job, size), "lower data.max_length", graph)
  return (action(session))
end

---As in training, a loss's reference is the model with the adapters that the run started from.
---@param subject Subject
---@param model Model
---@param path string of the token file
---@param size SplitSize
---@return string
local function reference_of(subject, model, path, size)
  local start = jobs.open(subject.start, model)
  for index, adapter in ipairs(subject.origins[1] and start.adapters or {}) do
    if adapter.saved and not subject.given[adapter.name] then
      provenance.check_saved(subject.origins[1], adapter.name, start.loras[index].folder)
    end
  end
  local changes = { evaluate = false, few_targets = jobs.has_few_targets(size) }
  local graph = forward.derive(start, start.recipe.settings.loss, size.all_examples, changes)
  return when_loaded(start, graph, size, function(session)
    return session:reference(path)
  end)
end

---@param subject Subject
---@param job Job
---@param path string of the token file
---@return table line as in metrics.jsonl
local function evaluate(subject, job, path)
  local _, size = examples.read(path, "eval", 0, job.recipe.where "data")
  local changes = { few_targets = jobs.has_few_targets(size) }
  local graph = forward.derive(job, job.recipe.settings.loss, size.all_examples, changes)
  local reference = sessions.needs_reference(graph) and reference_of(subject, job.model, path, size) or nil
  local metrics = when_loaded(job, graph, size, function(session)
    local found, first = session:evaluate(path, reference, 0, size.examples), 0
    for _, part in ipairs((subject.tokens_path and subject.manifest.training or job.data).eval_parts or {}) do
      for _, metric in ipairs(session:evaluate(path, reference, first, first + part.examples)) do
        found[#found + 1] = metric.name == "loss" and { name = part.metric, value = metric.value } or nil
      end
      first = first + part.examples
    end
    return found
  end)
  local line, keys = { step = subject.step, examples = size.examples, trained_tokens = size.targets }, {}
  for index, metric in ipairs(metrics) do
    if metric.value - metric.value ~= 0 then
      problem.raise(nil, "%s is not finite; %s", metric.name, forward.DIVERGED)
    end
    keys[index] = "eval_" .. metric.name
    line[keys[index]] = metric.value
  end
  return json.object(line, keys)
end

---@param line table
---@param subject Subject
---@return string
local function describe(line, subject)
  local tokens = line.trained_tokens > 0 and " with " .. counted(line.trained_tokens, "trained token") or ""
  local rows = counted(line.examples, "example")
  local text = { ("%s, on %s%s:\n"):format(subjects.describe(subject), rows, tokens) }
  for _, key in ipairs(json.keys(line)) do
    text[#text + 1] = key:find "^eval_" and ("  %-24s %.6g\n"):format(key, line[key]) or nil
  end
  return table.concat(text)
end

---@type Command
return {
  summary = "score a trained adapter, a checkpoint or the base model on the evaluation rows",
  operands = { "RECIPE_OR_PLAN" },
  flags = flags.joined(FLAGS, subjects.FLAGS, forward.FLAGS),
  run = function(options, path)
    local subject = subjects.open(path, options, forward.overrides(options))
    if subject.recipe.settings.loss.rewards then
      problem.raise(path, "qlc eval samples no answers; the run's metrics.jsonl has their held-out reward")
    end
    local job = open_trained(subject, nil, true)
    local line = examples.with_file(subject, job, function(tokens_path)
      return evaluate(subject, job, tokens_path)
    end)
    system.print(options.json and json.encode(line) .. "\n" or describe(line, subject))
  end,
}
