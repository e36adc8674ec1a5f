-- The wording of a plan's summary.
local counted = require("data.summary").counted
local json = require "native.json"
local layouts = require "planner.layouts"
local lengths = require "data.lengths"
local slurm = require "plan.slurm"

local report = {}

local USES = { "weights", "adapters", "optimizer", "activations", "scratch" }
local REMARKS = { adapters = "with their gradients", scratch = "dequantized weights and kernels' workspace" }
local SMALLEST_SHOWN_BYTES = (1 << 20) // 10

---@alias ReportRow [string, string, string?] label, value and remark

---@class Section
---@field title string
---@field rows ReportRow[]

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

---@param capacity any
---@return string?
local function out_of(capacity)
  return capacity ~= json.null and "of " .. report.size(capacity) or nil
end

---@param device table one of a summary's
---@return ReportRow[]
local function memory_rows(device)
  local rows = {}
  local function row(label, bytes, remark)
    rows[#rows + 1] = { label, ("%10s"):format(report.size(bytes)), remark }
  end
  for _, use in ipairs(USES) do
    row(use, device.peak_bytes[use], REMARKS[use])
  end
  row("arena", device.arena_bytes, "lower bound " .. report.size(device.lower_bound_bytes))
  local guess = device.measured and "" or "; a cautious guess"
  row("reserve", device.reserve_bytes, "for libraries and the driver" .. guess)
  row("total", device.total_bytes, out_of(device.capacity_bytes))
  row("host", device.host_bytes, out_of(device.host_capacity_bytes))
  return rows
end

---@param rows ReportRow[]
---@return string
local function lay_out(rows)
  local lines = {}
  for index, row in ipairs(rows) do
    lines[index] = ("  %-15s %s%s\n"):format(row[1], row[2], row[3] and "  (" .. row[3] .. ")" or "")
  end
  return table.concat(lines)
end

---@param device table one of a summary's
---@return string
function report.memory(device)
  return lay_out(memory_rows(device))
end

---Ranks that run one program take the same memory.
---@param summary table
---@return { device: table, ranks: string? }[] stages whose ranks are named only if the job has several
function report.stages(summary)
  local list, replicas = {}, #summary.devices // summary.layout.pipeline
  for first = 0, #summary.devices - 1, replicas do
    local ranks = replicas == 1 and "rank " .. first or ("ranks %d-%d"):format(first, first + replicas - 1)
    list[#list + 1] = { device = summary.devices[first + 1], ranks = #summary.devices > 1 and ranks or nil }
  end
  return list
end

---@param device table
---@return boolean
local function lacks_host_memory(device)
  return device.host_capacity_bytes ~= json.null and device.host_bytes > device.host_capacity_bytes
end

---@param summary table
---@return table device that takes the most memory
function report.fullest(summary)
  local fullest = summary.devices[1]
  for _, device in ipairs(summary.devices) do
    fullest = device.total_bytes > fullest.total_bytes and device or fullest
  end
  return fullest
end

---@param summary table
---@return string
function report.verdict(summary)
  local device, ranks = report.fullest(summary), #summary.devices
  if summary.fits and ranks > 1 then
    local format = "fits %d x %s as %s, in at most %s a rank"
    return format:format(ranks, device.name, summary.choices.layout, report.size(device.total_bytes))
  elseif summary.fits then
    return ("fits the %s in %s"):format(device.name, report.size(device.total_bytes))
  end
  local needed, capacity, what = device.total_bytes, device.capacity_bytes, "the " .. device.name
  if needed <= capacity then
    for _, other in ipairs(summary.devices) do
      device = lacks_host_memory(other) and other or device
    end
    needed, capacity, what = device.host_bytes, device.host_capacity_bytes, "the host's memory"
  end
  local shortfall = math.max(needed - capacity, SMALLEST_SHOWN_BYTES)
  local format = "does not fit %s: it needs %s at the least, which is %s too much"
  return format:format(what, report.size(needed), report.size(shortfall))
end

---@param summary table
---@return string
function report.speed(summary)
  local whole = summary.steps ~= json.null
    and (", %s for %s"):format(report.duration(summary.predicted_seconds), counted(summary.steps, "step"))
  return ("%s/s%s"):format(counted(summary.predicted_tokens_per_s, "token"), whole or "")
end

---@param data table a summary's
---@param settings table the recipe's data
---@return string
local function describe_data(data, settings)
  if data.assumed then
    local max_length = settings.max_length or lengths.assumed(settings) ~= lengths.ASSUMED
    return "not here, so every example is taken at "
      .. (max_length and "max_length" or counted(lengths.ASSUMED, "token") .. ", for want of max_length")
  end
  local held_out = data.eval_examples > 0
    and ("; %s to evaluate"):format(counted(data.eval_examples, "example"))
  local trained = data.trained_tokens > 0 and ", " .. counted(data.trained_tokens, "trained token")
  return ("%s, %s%s%s"):format(counted(data.examples, "example"), counted(data.tokens, "token"),
    trained or "", held_out or "")
end

---@param manifest table
---@return ReportRow
local function loss_row(manifest)
  local loss, seconds = manifest.recipe.loss, manifest.summary.predicted_reference_seconds
  local remarks = { loss.dropout == false and "dropout is off; loss.dropout = true keeps it" or nil }
  remarks[#remarks + 1] = seconds and ("a reference pass of %s comes first"):format(report.duration(seconds))
  remarks[#remarks + 1] = loss.group
    and ("%d answers of up to %s to each prompt"):format(loss.group, counted(loss.max_new_tokens, "token"))
  remarks[#remarks + 1] = (loss.on_policy or 0) > 0
    and ("the student writes %g%% of the answers"):format(100 * loss.on_policy) or nil
  local name = loss.kind .. (loss.variant and ", " .. loss.variant or "")
  return { "loss", name .. (loss.beta and (", beta %g"):format(loss.beta) or ""),
    remarks[1] and table.concat(remarks, "; ") }
end

---@param manifest table
---@return ReportRow
local function rate_row(manifest)
  local training = manifest.training
  local warmup = training.warmup_steps > 0 and manifest.summary.steps ~= json.null
    and ", after a warm-up of " .. counted(training.warmup_steps, "step")
  local floor = (training.floor or 0) > 0 and (" to %g"):format(training.floor * training.learning_rate)
  local remark = training.schedule .. (floor or "") .. (warmup or "")
  return { "learning rate", ("%g"):format(training.learning_rate), remark }
end

---@param manifest table
---@return ReportRow
local function speed_row(manifest)
  local summary = manifest.summary
  local cores = #summary.devices > 1 and "on two cores a rank" or "on two cores"
  local start_s = summary.predicted_start_seconds
  local remarks = { manifest.device.backend == "cpu" and cores or nil }
  remarks[#remarks + 1] = start_s and ("with %s to start"):format(report.duration(start_s))
  return { "predicted", report.speed(summary), remarks[1] and table.concat(remarks, ", ") }
end

---@param manifest table
---@return ReportRow
local function stack_row(manifest)
  local names, reason = {}, manifest.stack.reason
  for index, adapter in ipairs(manifest.adapters) do
    names[index] = adapter.name .. (adapter.trainable and "" or " (frozen)")
  end
  local remark = reason and "no stack folder: " .. reason or "folded into one in the stack folder"
  return { "stack", table.concat(names, " + "), remark }
end

---@param model table as a manifest has it
---@param quant { kind: string }
---@return string
local function storage_of(model, quant)
  return model.stored_as and "the checkpoint's own " .. model.stored_as
    or quant.kind == "none" and "unquantized" or quant.kind
end

---@param manifest table
---@return ReportRow
local function teacher_row(manifest)
  local teacher, size = manifest.teacher, counted(manifest.summary.parameters.teacher, "parameter")
  local storage = storage_of(teacher, manifest.recipe.loss.teacher_quant)
  return { "teacher", ("%s, %s, %s"):format(teacher.id or teacher.folder, size, storage),
    teacher.weights and "random weights" or nil }
end

---@param manifest table
---@return ReportRow[]
local function job_rows(manifest)
  local summary, recipe = manifest.summary, manifest.recipe
  local quant = storage_of(manifest.model, recipe.quant)
  local on_cpu, least = manifest.device.backend == "cpu", summary.least
  local host_size = report.size(least.host_bytes)
  local slower = least.total_bytes < report.fullest(summary).total_bytes
  local rows = {
    {
      "model",
      (recipe.model.id or recipe.model.folder) .. ", " .. counted(summary.parameters.total, "parameter"),
      summary.weights and "random weights" or nil,
    },
    {
      "trained",
      ("%s, over %s weights, in %s"):format(counted(summary.parameters.trainable, "parameter"), quant,
        summary.choices.precision),
      summary.undropped_experts and "dropout skips the routed experts, as PEFT has none there" or nil,
    },
    loss_row(manifest),
    rate_row(manifest),
    { "data", describe_data(summary.data, recipe.data) },
    speed_row(manifest),
    {
      "least memory", report.size(least.total_bytes),
      slower and "more slowly" .. (on_cpu and "" or (", with %s of host memory"):format(host_size)) or nil,
    },
  }
  if manifest.teacher then
    table.insert(rows, 3, teacher_row(manifest))
  end
  if manifest.stack then
    table.insert(rows, 3, stack_row(manifest))
  end
  return rows
end

---@param summary table
---@return ReportRow
local function prefix_row(summary)
  local data = summary.data
  if not data.saved_tokens then
    return { "prefixes", summary.choices.share_prefixes and "shared" or "not shared", data.unshared_because }
  end
  local saved = counted(data.saved_tokens, "token")
  local share = 100 * data.saved_tokens / (data.tokens_with_answers or data.tokens)
  return { "prefixes", "shared", ("saves about %s an epoch, %.0f%%"):format(saved, share) }
end

---@param summary table
---@return ReportRow[]
local function choice_rows(summary)
  local choices = summary.choices
  local function priced(label, choice, value)
    local cost = summary.costs[choice]
    local format = "frees %s, takes %.1f%% of a step"
    local remark = format:format(report.size(cost.saved_bytes), 100 * cost.step_share)
    return { label, value, cost.saved_bytes > 0 and remark or nil }
  end
  local function in_layers(layers)
    return layers == "none" and layers or (layers:find "^%d+$" and "in layer " or "in layers ") .. layers
  end
  local function chunked(rows)
    return rows < choices.micro_batch_tokens and counted(rows, "row") .. " at a time" or "all rows at once"
  end
  local has_transfers = choices.offloaded_layers ~= "none" or choices.streamed_layers ~= "none"
  local staging = choices.decode_ahead and "ahead" or "in line"
  local rows = {
    {
      "micro-batch", "up to " .. counted(choices.micro_batch_tokens, "token"),
      ("%d in an average step"):format(choices.micro_batches),
    },
    prefix_row(summary),
    priced("recompute", "recompute", in_layers(choices.recomputed_layers)),
    priced("offload", "offload", in_layers(choices.offloaded_layers)),
    priced("stream weights", "stream_weights", in_layers(choices.streamed_layers)),
    priced("embeddings", "host_embeddings", choices.host_embeddings and "on the host" or "on the device"),
    { "head", chunked(choices.head_rows) },
    { "MLP", chunked(choices.mlp_rows) },
    {
      "dequantizing", choices.fuse_dequantizing and "in the matmuls" or staging,
      choices.dequantized_layers and "but only once " .. in_layers(choices.dequantized_layers)
        or choices.fuse_dequantizing and "where that is faster, and else " .. staging
        or choices.decode_ahead and has_transfers and "except in layers that offload or stream" or nil,
    },
    { "fusion", choices.fuse and "on" or "off" },
  }
  rows[#rows + 1] = choices.host_optimizer and priced("optimizer", "host_optimizer", "on the host")
  local sampling = choices.sampling
  if sampling then
    local share = ("takes %.1f%% of a step, at most"):format(100 * sampling.step_share)
    local value = ("%s, in %s"):format(counted(sampling.places, "place"), counted(sampling.waves, "wave"))
    rows[#rows + 1] = { "sampling", value, share }
    rows[#rows + 1] = { "cache", report.size(sampling.cache_bytes), "shares its bytes with the activations" }
  end
  return rows
end

---@param summary table one that does not fit
---@return Section
local function advice_section(summary)
  local rows = {}
  for index, advice in ipairs(summary.advice) do
    rows[index] = {
      advice.changes_learning and "alters learning" or "same result",
      "--set '" .. table.concat(advice.set, "' --set '") .. "'",
      "fits in " .. report.size(advice.total_bytes)
        .. (advice.cut_rows and "; cuts " .. counted(advice.cut_rows, "row") or ""),
    }
  end
  local title = #rows > 0 and "Each of these changes fits" or "No single change that qlc tried fits"
  return { title = title, rows = rows }
end

---@param summary table
---@return Section[]
local function memory_sections(summary)
  local sections = {}
  for number, stage in ipairs(report.stages(summary)) do
    local device = stage.device
    local whose = stage.ranks and (" of %s (layers %s)"):format(stage.ranks, device.layers) or ""
    local title = ("Memory on the %s%s, at its peak"):format(device.name, whose)
    sections[number] = { title = title, rows = memory_rows(device) }
  end
  return sections
end

---@param summary table
---@return Section
local function layout_section(summary)
  local layout, shard = summary.layout, summary.costs.shard
  local nodes = ("%s of %d"):format(counted(#summary.devices // layout.per_node, "node"), layout.per_node)
  local rows = {
    { "chosen", summary.choices.layout, nodes },
    { "host memory", report.size(slurm.node_host_bytes(summary)), "for all the ranks of a node" },
  }
  rows[#rows + 1] = shard and { "gathering", ("%.1f%% of a step"):format(100 * shard.step_share) }
  for _, other in ipairs(summary.runners_up or {}) do
    local speed = other.fits and ("predicted %s/s"):format(counted(other.predicted_tokens_per_s, "token"))
    if speed and other.predicted_tokens_per_s > summary.predicted_tokens_per_s then
      speed = speed .. "; too small a gain for a less simple layout"
    end
    rows[#rows + 1] = { "runner-up", layouts.describe(other), speed or "does not fit" }
  end
  return { title = "Layout", rows = rows }
end

---@param manifest table
---@return Section[]
function report.sections(manifest)
  local summary = manifest.summary
  local fingerprints = {
    { "learning", summary.fingerprints.learning }, { "execution", summary.fingerprints.execution },
  }
  local sections = memory_sections(summary)
  table.insert(sections, 1, { title = "Job", rows = job_rows(manifest) })
  if #summary.devices > 1 then
    table.insert(sections, 2, layout_section(summary))
  end
  table.insert(sections, { title = "Choices", rows = choice_rows(summary) })
  local last = summary.fits and { title = "Fingerprints", rows = fingerprints } or advice_section(summary)
  table.insert(sections, last)
  return sections
end

---@param sections Section[]
---@return string
local function as_text(sections)
  local parts = {}
  for index, section in ipairs(sections) do
    parts[index] = ("\n%s\n%s"):format(section.title, lay_out(section.rows))
  end
  return table.concat(parts)
end

---@param summary table one that does not fit
---@return string
function report.refusal(summary)
  local sections = memory_sections(summary)
  table.insert(sections, advice_section(summary))
  return ("the job %s\n%s"):format(report.verdict(summary), as_text(sections):sub(1, -2))
end

---@param manifest table
---@return string
function report.headline(manifest)
  return ("The job %s."):format(report.verdict(manifest.summary))
end

---@param manifest table
---@return string
function report.explain(manifest)
  local request = manifest.summary.slurm
  return report.headline(manifest) .. "\n" .. as_text(report.sections(manifest))
    .. (request and ("\nFor Slurm\n%s\n"):format(table.concat(request.lines, "\n")) or "")
end

return report
