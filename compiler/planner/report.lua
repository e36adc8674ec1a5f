-- The wording of a plan's summary.
local counted = require("data.summary").counted
local json = require "native.json"

local report = {}

local USES = { "weights", "adapters", "optimizer", "activations", "scratch" }

---@param bytes integer
---@return string
function report.size(bytes)
  return bytes >= 1 << 30 and ("%.2f GiB"):format(bytes / (1 << 30)) or ("%.1f MiB"):format(bytes / (1 << 20))
end

---@param seconds number
---@return string
function report.duration(seconds)
  return seconds < 120 and ("%.0f s"):format(seconds)
    or seconds < 7200 and ("%.0f min"):format(seconds / 60)
    or ("%.1f h"):format(seconds / 3600)
end

---@param device table one of a summary's
---@return string
function report.memory(device)
  local lines = {}
  local function row(label, bytes, remark)
    lines[#lines + 1] = ("  %-12s %11s%s\n"):format(label, report.size(bytes), remark and "  " .. remark or "")
  end
  for _, use in ipairs(USES) do
    row(use, device.peak_bytes[use], use == "adapters" and "with their gradients" or nil)
  end
  local lower_bound = "lower bound " .. report.size(device.lower_bound_bytes)
  row("arena", device.arena_bytes, lower_bound)
  row("reserve", device.reserve_bytes, "for the driver and libraries")
  local limited = device.capacity_bytes ~= json.null
  row("total", device.total_bytes, limited and "of " .. report.size(device.capacity_bytes) or nil)
  return table.concat(lines)
end

---@param summary table
---@return string
function report.verdict(summary)
  local device = summary.devices[1]
  if summary.fits then
    return ("fits the %s in %s"):format(device.name, report.size(device.total_bytes))
  end
  return ("does not fit the %s: it needs %s at the least, which is %s too much"):format(
    device.name, report.size(device.total_bytes), report.size(device.total_bytes - device.capacity_bytes))
end

---@param summary table
---@return string
function report.speed(summary)
  local known = summary.steps ~= json.null
  local whole = known and (", %s for %s"):format(report.duration(summary.predicted_seconds), counted(summary.steps, "step"))
  return ("%s/s%s"):format(counted(summary.predicted_tokens_per_s, "token"), whole or "")
end

---@param data table a summary's
---@return string
local function describe_data(data)
  if data.assumed then
    return "not here, so every example is taken at max_length"
  end
  local held_out = data.eval_examples > 0 and ("; %s to evaluate"):format(counted(data.eval_examples, "example"))
  return ("%s, %s, %s%s"):format(counted(data.examples, "example"), counted(data.tokens, "token"),
    counted(data.trained_tokens, "trained token"), held_out or "")
end

---@param manifest table
---@return string
function report.explain(manifest)
  local summary, recipe = manifest.summary, manifest.recipe
  local choices, device = summary.choices, summary.devices[1]
  return table.concat {
    ("The job %s.\n\n"):format(report.verdict(summary)),
    ("Model      %s, %s%s\n"):format(recipe.model.id or recipe.model.folder,
      counted(summary.parameters.total, "parameter"), summary.weights and ", random weights" or ""),
    ("Trained    %s, over %s weights, in %s\n"):format(counted(summary.parameters.trainable, "parameter"),
      recipe.quant.kind == "none" and "unquantized" or recipe.quant.kind, choices.precision),
    ("Data       %s\n"):format(describe_data(summary.data)),
    ("Predicted  %s\n\n"):format(report.speed(summary)),
    ("Memory on the %s, at its peak\n%s"):format(device.name, report.memory(device)),
    ("  and %s of host memory for transfers\n\n"):format(report.size(device.host_bytes)),
    "Choices\n",
    ("  micro-batch  up to %s\n"):format(counted(choices.micro_batch_tokens, "token")),
    ("  recompute    %d of %s\n"):format(choices.recomputed_layers, counted(choices.layers, "layer")),
    ("  head         %s at a time\n"):format(counted(choices.head_rows, "row")),
    ("  fusion       %s\n\n"):format(choices.fuse and "on" or "off"),
    ("Fingerprints: learning %s, execution %s\n"):format(summary.fingerprints.learning,
      summary.fingerprints.execution),
  }
end

return report
