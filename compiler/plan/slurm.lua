-- What to ask Slurm for, to run a plan.
local json = require "native.json"

local slurm = {}

local GIB = 1 << 30
local MEMORY_MARGIN = 1.1
-- A prediction leaves out evaluations, saves and a cold disk.
local TIME_MARGIN, SPARE_MINUTES = 1.25, 10

---The ranks of rank 0's stage are all planned with room for its copy of a checkpoint, which only it makes.
---@param summary table
---@return integer bytes that the ranks of the fullest node take on its host
function slurm.node_host_bytes(summary)
  local most, sum = 0, 0
  for number, device in ipairs(summary.devices) do
    local unused = number > 1 and device.stage == 0 and summary.snapshot_bytes or 0
    sum = ((number - 1) % summary.layout.per_node > 0 and sum or 0) + device.host_bytes - unused
    most = math.max(most, sum)
  end
  return most
end

---@param manifest table
---@return table request with `lines`; it has no time if the number of steps is unknown
function slurm.request(manifest)
  local summary = manifest.summary
  local per_node, seconds = summary.layout.per_node, summary.predicted_seconds
  local request = {
    nodes = #summary.devices // per_node, ntasks_per_node = per_node,
    gpus_per_node = manifest.device.backend == "cuda" and per_node or 0,
    mem_gib = math.ceil(slurm.node_host_bytes(summary) * MEMORY_MARGIN / GIB),
    time_minutes = seconds ~= json.null and math.ceil(seconds * TIME_MARGIN / 60) + SPARE_MINUTES or nil,
    lines = {},
  }
  local function ask(format, ...)
    table.insert(request.lines, "#SBATCH " .. format:format(...))
  end
  ask("--nodes=%d", request.nodes)
  ask("--ntasks-per-node=%d", per_node)
  if request.gpus_per_node > 0 then
    ask("--gpus-per-node=%d", per_node)
  end
  ask("--mem=%dG", request.mem_gib)
  if request.time_minutes then
    ask("--time=%.0f:%02.0f:00", request.time_minutes // 60, request.time_minutes % 60)
  end
  return request
end

return slurm
