-- The ways to spread a job over its ranks, and the subgroups of ranks that each one's collectives join.
-- Ranks are numbered so that the most traffic goes least far.
local fused = require "adapters.fused"
local json = require "native.json"
local losses = require "losses"
local problem = require "host.problem"
local with = require "host.with"

local layouts = {}

local WORLD = "world"
local AXES = { "data", "shard", "context", "expert", "pipeline" }
local NEAREST_FIRST = { "expert", "context", "shard", "data", "pipeline" }
local COSTLIEST_FIRST = { "context", "expert", "pipeline", "shard" } -- and data takes what they leave
-- The search leaves a rank at least this much of the longest example, since less does not fill a card.
local LEAST_CONTEXT_TOKENS = 1024

-- The axes along which the members of a subgroup differ. Of equal groups, the first gives the name.
local PURPOSES = {
  { "replicas", expert = true, context = true, shard = true, data = true },
  { "experts", expert = true },
  { "contexts", context = true },
  { "expert_replicas", context = true, shard = true, data = true },
  { "shards", shard = true },
  { "stages", pipeline = true },
}

---@class Axes
---@field data integer
---@field shard integer
---@field context integer
---@field expert integer
---@field pipeline integer

---@class Layout: Axes
---@field replicas integer shares of a step's examples; `context` ranks of each stage divide one's tokens
---@field ranks integer
---@field per_node integer
---@field gpus? integer[]

---@param source table a plan from before an axis lacks it
---@return Axes
function layouts.axes(source)
  local axes = {}
  for _, axis in ipairs(AXES) do
    axes[axis] = source[axis] or 1
  end
  return axes
end

---@param axes Axes
---@return integer
function layouts.replicas(axes)
  return axes.data * axes.shard * axes.expert
end

---@param device Device
---@param given table<string, integer> the axes above 1
---@return Layout
local function new(device, given)
  local axes = layouts.axes(given)
  return with(axes, {
    replicas = layouts.replicas(axes), ranks = device.count, per_node = device.per_node, gpus = device.gpus,
  })
end

---The layout whose one program derives as this one's would if its stages were joined.
---@param device Device
---@param layout Layout
---@return Layout
function layouts.uncut(device, layout)
  local data = layout.data * layout.shard * layout.pipeline
  return new(device, { data = data, context = layout.context, expert = layout.expert })
end

---@param layout Axes
---@return string such as "data 2 x pipeline 4"
function layouts.describe(layout)
  local parts, axes = {}, layouts.axes(layout)
  for _, axis in ipairs(AXES) do
    parts[#parts + 1] = axes[axis] > 1 and axis .. " " .. axes[axis] or nil
  end
  return parts[1] and table.concat(parts, " x ") or "one device"
end

---@param job Job
---@param members integer
---@return string? reason why they cannot divide its experts
local function objection_to_experts(job, members)
  local teacher = job.model.teacher
  if not (job.model.mixture or teacher and teacher.mixture) then
    return "parallel.expert divides routed experts, and the model has none"
  end
  for _, model in ipairs { job.model, teacher } do
    for _, linear in ipairs(model.linears) do
      if (linear.experts or 0) % members > 0 then
        return ("parallel.expert must divide the %d experts of %s"):format(linear.experts, linear.module)
      end
    end
  end
  if job.recipe.settings.train.optimizer.bits == 8 and fused.trains_experts(job.adapters) then
    return "parallel.expert would cut the blocks in which optimizer.bits = 8 keeps the experts' moments"
  end
end

---@param job Job
---@param layout Layout
---@return string? reason why the job cannot have it
local function objection(job, layout)
  if layout.pipeline > job.model:planned_layers() then
    return ("each stage needs a layer, and the model has %d"):format(job.model:planned_layers())
  elseif layout.data < layout.ranks and losses.find(job.recipe.settings.loss).sampling then
    return "the loss samples its answers, which takes a whole model on each device, as parallel.data has"
  end
  return layout.expert > 1 and objection_to_experts(job, layout.expert) or nil
end

---@param job Job
---@param given table the recipe's `parallel`
---@return Layout
local function pinned(job, given)
  local layout, place = new(job.device, given), job.recipe.where "parallel"
  local product, reason = layout.replicas * layout.context * layout.pipeline, objection(job, layout)
  if product ~= layout.ranks then
    local format = "%s takes %d, but the hardware's count is %d"
    problem.raise(place, format, layouts.describe(layout), product, layout.ranks)
  elseif reason then
    problem.raise(place, "%s cannot be: %s", layouts.describe(layout), reason)
  end
  return layout
end

---@param job Job
---@return Layout[] the simplest first
function layouts.allowed(job)
  local given, list = job.recipe.settings.parallel, {}
  if given ~= "auto" then
    return { pinned(job, given) }
  end
  local function divide(axes, number, left)
    local axis = COSTLIEST_FIRST[number]
    if not axis then
      local layout = new(job.device, with(axes, { data = left }))
      list[#list + 1] = not objection(job, layout) and layout or nil
      return
    end
    local most = axis == "context" and math.max(1, job.data.longest // LEAST_CONTEXT_TOKENS) or left
    for size = 1, math.min(left, most) do
      if left % size == 0 then
        divide(with(axes, { [axis] = size }), number + 1, left // size)
      end
    end
  end
  divide({}, 1, job.device.count)
  return list
end

---@param layout Layout
---@param purpose string
---@return integer[] offsets of a subgroup's members from its first, rising
---@return integer span the ranks in a block that holds whole subgroups
local function offsets_of(layout, purpose)
  if purpose == "ends" then
    return { 0, layout.pipeline > 1 and layout.ranks - layout.ranks // layout.pipeline or nil }, layout.ranks
  end
  local offsets, stride, span, along = { 0 }, 1, 1, {}
  for _, entry in ipairs(PURPOSES) do
    along = entry[1] == purpose and entry or along
  end
  for _, axis in ipairs(NEAREST_FIRST) do
    local nearer = #offsets
    for index = nearer, along[axis] and nearer * layout[axis] - 1 or 0 do
      offsets[index + 1], span = offsets[index % nearer + 1] + index // nearer * stride, stride * layout[axis]
    end
    stride = stride * layout[axis]
  end
  return offsets, span
end

---Each group costs a communicator, so equal ones go by one name.
---@param layout Layout
---@return table<string, string?> names by purpose, of which `ends` is one; none for a lone rank
function layouts.groups(layout)
  local names, taken = {}, {}
  for number = 1, #PURPOSES + 1 do
    local purpose = PURPOSES[number] and PURPOSES[number][1] or "ends"
    local offsets = offsets_of(layout, purpose)
    local key = table.concat(offsets, " ")
    taken[key] = taken[key] or #offsets == layout.ranks and WORLD or purpose
    names[purpose] = #offsets > 1 and taken[key] or nil
  end
  return names
end

---A ring that leaves its node goes out through all its members' network links at once.
---@param layout Layout
---@param device Device
---@param purpose string
---@return number bytes_per_s
function layouts.link(layout, device, purpose)
  local offsets, span = offsets_of(layout, purpose)
  if layout.per_node % span == 0 then
    return device.peer_bytes_per_s
  end
  local abreast = 1
  while purpose ~= "stages" and (offsets[abreast + 1] or math.huge) < layout.per_node do
    abreast = abreast + 1
  end
  return math.min(device.peer_bytes_per_s, abreast * device.network_bytes_per_s)
end

---@alias Link { members: integer, bytes_per_s: number }

---@param layout Layout
---@param device Device
---@return table<string, Link> links of the groups that divide a layer's work, by name
function layouts.layer_links(layout, device)
  local links, names = json.object {}, layouts.groups(layout)
  for purpose, members in pairs { experts = layout.expert, contexts = layout.context } do
    if members > 1 then
      links[names[purpose]] = { members = members, bytes_per_s = layouts.link(layout, device, purpose) }
    end
  end
  return links
end

---@param layout Layout
---@param purpose string
---@return integer[][]
local function members_of(layout, purpose)
  local offsets, list, seated = offsets_of(layout, purpose), {}, {}
  for first = 0, layout.ranks - 1 - offsets[#offsets] do
    if not seated[first] then
      local members = {}
      for member, offset in ipairs(offsets) do
        members[member], seated[first + offset] = first + offset, true
      end
      list[#list + 1] = members
    end
  end
  return list
end

---@param layout Layout
---@param rank integer from 0
---@return integer stage from 0
function layouts.stage_of(layout, rank)
  return rank // (layout.ranks // layout.pipeline)
end

---The manifest's `layout`.
---@param layout Layout
---@param used table<string, boolean> the groups that the programs name
---@return table?
function layouts.for_manifest(layout, used)
  local ranks, groups = {}, {}
  for rank = 0, layout.ranks - 1 do
    local beyond_experts = rank // layout.expert
    ranks[rank + 1] = {
      program = layouts.stage_of(layout, rank),
      replica = (beyond_experts // layout.context * layout.expert + rank % layout.expert) % layout.replicas,
      part = layout.context > 1 and beyond_experts % layout.context or nil,
      gpu = layout.gpus and layout.gpus[rank + 1],
    }
  end
  for name in pairs(used) do
    groups[name] = name ~= WORLD and members_of(layout, name) or nil
  end
  local described = { ranks = ranks, per_node = layout.per_node, groups = json.object(groups) }
  return layout.ranks > 1 and described or nil
end

---A recurrence under `context` exchanges rows with every member, and each one in the node takes buffers.
---@param layout Layout
---@param job Job
---@param names table<any, string?> of groups, repeated or not
---@return integer bytes that a rank takes beside its arena
function layouts.reserve_bytes(layout, job, names)
  local device, recurs = job.device, job.model.recurs or job.model.teacher and job.model.teacher.recurs
  local peers = recurs and math.min(layout.context, layout.per_node) - 1 or 0
  local bytes, counted = device.reserve_bytes + peers * device.peer_bytes, { [WORLD] = true }
  for _, name in pairs(names) do
    bytes, counted[name] = bytes + (counted[name] and 0 or device.group_bytes), true
  end
  return bytes + (layout.ranks > 1 and device.transport_bytes or 0)
end

return layouts
