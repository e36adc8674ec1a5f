local json = require "native.json"
local page_of = require "review.page"
local plans = require "plan"
local problem = require "host.problem"
local summaries = require "plan.summary"
local system = require "native.system"
local trial = require "review.trial"

---@type Command
return {
  summary = "show a job's memory, the choices made for it and its predicted speed",
  operands = { "RECIPE_OR_PLAN" },
  flags = {
    { name = "--json", help = "write it as JSON" },
    { name = "--html", help = "write it as a self-contained page, with a picture of the memory over time" },
    { name = "--answer", value = "TEXT", help = "instead, try the reward functions on this answer" },
    { name = "--row", value = "JSON", help = "the row for that, in place of a training row" },
  },
  run = function(options, path)
    if options.json and options.html then
      error(problem.new("--json and --html exclude each other", problem.USAGE))
    elseif options.row and not options.answer or options.answer and options.html then
      error(problem.new("--answer goes with --row and --json, and --row needs it", problem.USAGE))
    elseif options.answer then
      local result = trial.run(path, options.set, options.answer, options.row)
      return system.print(options.json and json.encode(result) .. "\n" or trial.describe(result))
    end
    local manifest, programs = plans.inspect(path, options.set)
    system.print(options.json and json.encode(manifest.summary, true) .. "\n"
      or options.html and page_of(path:match "[^/]*$", manifest, programs)
      or summaries.explain(manifest))
    return not manifest.summary.fits and problem.DOES_NOT_FIT or nil
  end,
}
