-- From a recipe to a plan, and from either to a manifest.
local advice = require "planner.advice"
local arrange = require "planner.arrange"
local files = require "native.files"
local graphs = require "native.graph"
local jobs = require "job"
local manifests = require "plan.manifest"
local problem = require "host.problem"
local recipes = require "recipe"
local slurm = require "plan.slurm"

local planner = {}

---@param path string
---@param overrides string[]
---@return boolean
function planner.is_plan(path, overrides)
  local is_plan = files.is_plan(path) or path:find "%.bin$" ~= nil
  if is_plan and #overrides > 0 then
    error(problem.new(path .. ": --set changes a recipe, and this is a plan", problem.USAGE))
  end
  return is_plan
end

---@param job Job
---@param with_dumps? boolean
---@return Arrangement best or, if nothing fits, the smallest with advice
function planner.choose(job, with_dumps)
  local chosen = arrange.run(job, with_dumps)
  chosen.advice = not chosen.fits and advice.find(job, chosen) or nil
  return chosen
end

---@param manifest table
---@return table manifest
---@return any ...
local function with_slurm(manifest, ...)
  manifest.summary.slurm = manifest.summary.fits and slurm.request(manifest) or nil
  return manifest, ...
end

---Reads a plan, or plans a recipe without writing anything or needing its weights or data.
---@param path string
---@param overrides string[]
---@param with_dumps? boolean
---@return table manifest
---@return Graph[] programs
---@return string? dumps
function planner.inspect(path, overrides, with_dumps)
  if planner.is_plan(path, overrides) then
    return with_slurm(graphs.read_plan(path))
  end
  local job = jobs.open(recipes.load(path, overrides))
  jobs.estimate_data(job)
  local chosen = planner.choose(job, with_dumps)
  return with_slurm(manifests.build(job, chosen, files.folder(path)), chosen.graphs, chosen.dumps)
end

return planner
