local json = require "native.json"
local planner = require "planner"
local problem = require "frontend.problem"
local report = require "planner.report"
local system = require "native.system"

---@type Command
return {
  summary = "show a job's memory, the choices made for it and its predicted speed",
  operands = { "RECIPE_OR_PLAN" },
  flags = { { name = "--json", help = "write it as JSON" } },
  run = function(options, path)
    local manifest = planner.inspect(path, options.set)
    system.print(options.json and json.encode(manifest.summary, true) .. "\n" or report.explain(manifest))
    return not manifest.summary.fits and problem.DOES_NOT_FIT or nil
  end,
}
