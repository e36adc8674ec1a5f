local best = require "job.best"
local cards = require "export.cards"
local data = require "data"
local files = require "native.files"
local folders = require "plan.adapter_folders"
local graphs = require "native.graph"
local jobs = require "job"
local layouts = require "planner.layouts"
local manifests = require "plan.manifest"
local plans = require "plan"
local problem = require "host.problem"
local recipes = require "recipe"
local settings = require "review.settings"
local staleness = require "review.staleness"
local summaries = require "plan.summary"
local system = require "native.system"
local tokenizer_files = require "job.tokenizer_files"
local untrained = require "job.untrained_tokens"
local with = require "host.with"

---Prepares the data and plans the job, or refuses it if it does not fit.
---@param job Job
---@param path string of the plan
---@param tokens_path? string
---@return table manifest
---@return Graph[]
local function plan(job, path, tokens_path)
  jobs.prepare_data(job, tokens_path)
  local chosen = plans.choose(job)
  local manifest = manifests.build(job, chosen, files.folder(path))
  if not chosen.fits then
    local message = job.recipe.where "hardware" .. ": " .. summaries.refusal(manifest.summary)
    error(problem.new(message, problem.DOES_NOT_FIT))
  end
  best.check(job, manifest.training, chosen.graphs)
  manifest.learning = with(manifest.learning, tokenizer_files.record(job))
  local reviewed = { path = path, manifest = manifest, programs = chosen.graphs }
  cards.attach(job, reviewed)
  manifest.keys = settings.by_bearing(reviewed)
  return manifest, chosen.graphs
end

---Creates the folder of a file.
---@param path string
---@return table guard when closed, it removes the file, and the folders made here unless they are in use
local function make_room_for(path)
  local made, folder = { path }, files.folder(path)
  while not files.is_folder(folder) and not files.exists(folder) do
    made[#made + 1], folder = folder, files.folder(folder)
  end
  files.create_folder(files.folder(path))
  return setmetatable({}, { __close = function()
    for _, each in ipairs(made) do
      os.remove(each)
    end
  end })
end

---@param recipe Recipe
---@param path string
---@param runs_as? string the plan's name in the end, if it is about to run here
local function compile(recipe, path, runs_as)
  local job = jobs.open(recipe)
  -- The tokens keep a name of their own until the plan is sure, so that a failure leaves the old pair alone.
  local pending = path .. ".tokens.new"
  local _ <close> = make_room_for(pending)
  local manifest, programs = plan(job, path, pending)
  for _, model in ipairs { job.model, job.model.teacher } do
    if (runs_as or recipe.settings.hardware.kind == "local") and not model.random then
      model.source:fetch_weights()
    end
  end
  untrained.check(job) -- only now may the weights be here
  files.write(path, graphs.encode_plan(manifest, programs))
  local moved, cause = os.rename(pending, path .. ".tokens")
  if not moved then
    os.remove(path)
    problem.raise(path .. ".tokens", "%s", cause)
  end
  if recipe.given "train.eval_every" and job.data.eval.examples == 0 then
    local format = "%s: warning: eval_every is idle without evaluation rows; set data.holdout or data.eval"
    system.notify(format:format(recipe.where "train.eval_every"))
  end
  if recipe.settings.loss.on_policy == 0 and recipe.given "loss.temperature" then
    local format = "%s: warning: the temperature is for sampling alone, and idle while on_policy is 0"
    system.notify(format:format(recipe.where "loss.temperature"))
  end
  local replicas, batch = layouts.replicas(manifest.summary.layout), recipe.settings.train.global_batch
  if replicas > batch then
    local format = "%s: warning: a step's %d examples leave some of the %d copies of the model idle; "
      .. "global_batch counts those of all devices"
    system.notify(format:format(recipe.where "train.global_batch", batch, replicas))
  end
  folders.notify_limits(job, manifest.stack)
  system.print(data.describe(job.data) .. "\n")
  system.print(("%s %s%s. Predicted: %s.\n"):format(runs_as or path, summaries.verdict(manifest.summary),
    (job.model.random or (job.model.teacher or {}).random) and ", with random weights" or "",
    summaries.speed(manifest.summary)))
end

---@param recipe Recipe
---@param path string
local function check(recipe, path)
  local manifest, programs = plan(jobs.open(recipe), path)
  staleness.check(recipe, { path = path, manifest = manifest, programs = programs })
end

---A slip of the shell's completion must not replace an input. An empty file holds nothing to lose.
---@param path string
---@return boolean
local function may_hold_plan(path)
  if files.is_folder(path) or path:find "%.lua$" or path:find "/$" or path == "" then
    return false
  end
  return not files.exists(path) or plans.is_plan(path, {}) or (pcall(files.read, path, 0))
end

---@class Compile: Command
return {
  compile = compile,
  may_hold_plan = may_hold_plan,
  summary = "turn a recipe into a plan, with its prepared tokens beside it",
  operands = { "RECIPE" },
  flags = {
    { name = "--output", short = "-o", value = "PLAN", help = "where to write it (plan.bin)" },
    { name = "--check", help = "write nothing, and fail if PLAN is absent or out of date" },
  },
  run = function(options, recipe_path)
    local path = options.output or "plan.bin"
    if not may_hold_plan(path) then
      error(problem.new(("-o takes the name of the plan to write, not '%s'"):format(path), problem.USAGE))
    end
    local action = options.check and check or compile
    action(recipes.load(recipe_path, options.set), path)
  end,
}
