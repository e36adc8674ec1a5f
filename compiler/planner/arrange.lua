-- Chooses a layout. Each pairing of a layout with a token capacity starts with a bound on its speed. The one
-- that looks fastest is examined more closely, first by an estimate and then by planning its stages, until
-- one that was planned and fits is ahead of all the rest. A winner that takes much host memory gives way to
-- one under a lower limit on the host that is nearly as fast.
local candidates = require "planner.candidates"
local digests = require "planner.digest"
local estimates = require "planner.estimates"
local layouts = require "planner.layouts"
local quantization = require "models.quantization"
local search = require "planner.search"
local shapes = require "planner.shapes"
local stages = require "planner.stages"
local with = require "host.with"

local arrange = {}

-- A layout must be this much faster than a simpler one to be worth its further communicators and traffic.
local WORTHWHILE = 1.01
-- Planning a layout in full takes as long as planning one device, so only so many get that far.
local MOST_PLANNED, MOST_HOPELESS, RUNNERS_UP = 4, 2, 3
-- Pinned memory is lost to the rest of the machine, so beyond what that can spare it must gain this much.
local WORTH_MORE_HOST = 1.05
local HOST_LIMIT_GROWTH = 1.5

---@class Arrangement
---@field layout Layout
---@field cuts integer[]
---@field stages Candidate[]
---@field graphs Graph[]
---@field fits boolean
---@field step_s number predicted, for a step of average examples
---@field step_tokens number
---@field reference_s number predicted, for the examples of such a step
---@field start_s number predicted, from the launch until the weights are loaded
---@field total_bytes integer of the rank that needs most
---@field host_bytes integer likewise
---@field dumps string
---@field digest table
---@field derived Derived[] by stage
---@field least? { total_bytes: integer, host_bytes: integer }
---@field runners_up? { layout: Layout, step_s: number, fits: boolean }[]
---@field advice? Advice[]

---The stages start side by side, and each reads its own layers.
---@param job Job
---@param planned Candidate[]
---@return number seconds
local function start_s(job, planned)
  local device, model, longest_s = job.device, job.model, 0
  local stored_bytes = 0
  for _, each in ipairs { model, model.teacher } do
    stored_bytes = stored_bytes + (each.random and 0 or quantization.stored_bytes(each))
  end
  for _, stage in ipairs(planned) do
    local load_s = stored_bytes * #stage.levels.first / model:planned_layers() / device.load_bytes_per_s
    longest_s = math.max(longest_s, stage.arenas.pinned / device.pin_bytes_per_s + load_s)
  end
  return device.open_s + longest_s
end

---@param job Job
---@param layout Layout
---@param cuts integer[]
---@param planned Candidate[]
---@param derived Derived[]
---@return Arrangement
local function assemble(job, layout, cuts, planned, derived)
  local shape, graphs, dumps, references = planned[1].levels.shape, {}, {}, {}
  local fits, total_bytes, host_bytes = true, 0, 0
  for number, stage in ipairs(planned) do
    local heading = #planned > 1 and stage.dumps ~= "" and ("\n======== stage %d\n"):format(number - 1) or ""
    graphs[number], dumps[number] = stage.graph, heading .. stage.dumps
    local reference_s = (stage.levels.prices.reference_s or 0) * shape.micro_batches
    references[number] = { step_s = reference_s, update_s = 0 }
    fits, total_bytes = fits and stage.fits, math.max(total_bytes, stage.total_bytes)
    host_bytes = math.max(host_bytes, stage.host_bytes)
  end
  local step_s = stages.step_s(planned, shape.micro_batches)
  return {
    layout = layout, cuts = cuts, stages = planned, graphs = graphs, fits = fits, step_s = step_s,
    step_tokens = shape.step_tokens, total_bytes = total_bytes, host_bytes = host_bytes,
    dumps = table.concat(dumps), derived = derived, start_s = start_s(job, planned),
    reference_s = stages.step_s(references, shape.micro_batches),
    digest = digests.of(job, layout, planned, step_s),
  }
end

---@class Option
---@field layout Layout
---@field shape Shape
---@field step_s number
---@field rough? boolean bounded by the graph of a layout that divides no layer's work
---@field cuts? integer[] once it is estimated
---@field fits? boolean
---@field arrangement? Arrangement once it is planned

---@class Terms what a search is asked for
---@field mode Inspection
---@field slowest_s? number
---@field wholes table<string, Derived> the uncut model's graphs, which all searches share
---@field wholes_mode Inspection

---@class Contest: Terms
---@field job Job
---@field allowed Layout[]
---@field options Option[]

---Only the axes that divide a layer's work change its graph.
---@param contest Contest
---@param layout Layout
---@return Derived
local function uncut_graph(contest, layout)
  local job, wholes, key = contest.job, contest.wholes, layout.context .. " " .. layout.expert
  wholes[key] = wholes[key] or search.derive(job, stages.uncut(job, layout), contest.wholes_mode)
  return with(wholes[key], { mode = contest.mode, slowest_s = contest.slowest_s })
end

---All stages of a pipeline take the same micro-batches. If one cannot, each shows its least.
---@param contest Contest
---@param option { layout: Layout, shape: Shape?, cuts: integer[]? }
---@return Arrangement? arrangement none for a trial that does not fit
local function plan(contest, option)
  local job, layout, planned, derived = contest.job, option.layout, {}, {}
  local tokens, fits = layout.pipeline > 1 and option.shape.capacity.tokens or nil, true
  local cut = stages.cut(layout, option.cuts)
  for number, stage in ipairs(cut) do
    derived[number] = tokens and search.derive(job, stage, contest.mode) or uncut_graph(contest, layout)
    planned[number] = search.run(job, stage, derived[number], tokens)
    fits = fits and planned[number] ~= nil
  end
  if not fits and contest.mode == "trial" then
    return nil
  end
  for number = 1, fits and 0 or layout.pipeline do
    planned[number] = search.smallest(job, cut[number], derived[number])
  end
  return assemble(job, layout, option.cuts, planned, derived)
end

---On a CPU, what is pinned to the host counts too, so a faster plan can be the smaller one.
---@param job Job
---@param chosen Arrangement
---@return Arrangement
local function with_least(job, chosen)
  local least, cut = { total_bytes = 0, host_bytes = 0 }, stages.cut(chosen.layout, chosen.cuts)
  for number, stage in ipairs(chosen.stages) do
    local floor = chosen.fits and search.smallest(job, cut[number], chosen.derived[number]) or stage
    floor = job.device.backend == "cpu" and stage.total_bytes < floor.total_bytes and stage or floor
    least.total_bytes = math.max(least.total_bytes, floor.total_bytes)
    least.host_bytes = math.max(least.host_bytes, floor.host_bytes)
  end
  chosen.least = least
  return chosen
end

---@param contest Contest
---@param layout Layout
---@param shape Shape
---@return Whole
local function whole_for(contest, layout, shape)
  local job, derived = contest.job, uncut_graph(contest, layout)
  local passing_bytes = search.passing_bytes(job, stages.uncut(job, layout), derived)
  local reserve_bytes = layouts.reserve_bytes(layout, job, layouts.groups(layout))
  return {
    job = job, layout = layout, shape = shape, prices = search.prices(job, derived, shape),
    host_bytes = candidates.host_room(job, derived), frontiers = derived.known.frontiers,
    room_bytes = (job.device.capacity_bytes or math.huge) - reserve_bytes - passing_bytes,
  }
end

---@param contest Contest
---@param layout Layout
---@param shape Shape
---@return number step_s
local function bound(contest, layout, shape)
  local job = contest.job
  return estimates.bound(job, layout, shape, search.prices(job, uncut_graph(contest, layout), shape))
end

---Dividing a layer's work only adds messages to it, but for this: each expert meets the rows of all members.
---@param contest Contest
---@param layout Layout
---@param shape Shape
---@return number step_s
local function rough_bound(contest, layout, shape)
  local job, members, load = contest.job, layout.expert, shape.load
  local derived = uncut_graph(contest, contest.allowed[1])
  local pooled = with(shape, {
    load = with(load, { tokens = members * load.tokens, targets = members * load.targets }),
    head_rows = members * shape.head_rows, mlp_rows = members * shape.mlp_rows,
  })
  local prices, mixed_bytes = search.prices(job, derived, pooled), 0
  for _, layer in ipairs(prices.layers) do
    mixed_bytes = mixed_bytes + layer.mixed_token_bytes
  end
  local sent_bytes = 2 * mixed_bytes * (members - 1) * shape.capacity.tokens * shape.micro_batches
  return estimates.bound(job, layout, shape, prices) / members
    + sent_bytes / layout.pipeline / layouts.link(layout, job.device, "experts")
end

---@param contest Contest
---@param layout Layout
---@param rough boolean
local function add_options(contest, layout, rough)
  local tokens
  for _, shape in ipairs(shapes.list(contest.job, layout)) do
    if shape.capacity.tokens ~= tokens then
      local bound_s = (rough and rough_bound or bound)(contest, layout, shape)
      table.insert(contest.options, { layout = layout, shape = shape, step_s = bound_s, rough = rough })
      tokens = shape.capacity.tokens
    end
  end
end

---@param contest Contest
---@param option Option
local function estimate(contest, option)
  if option.rough then
    option.step_s, option.rough = bound(contest, option.layout, option.shape), false
    return
  end
  option.step_s, option.cuts, option.fits = estimates.balance(whole_for(contest, option.layout, option.shape))
end

---@param options Option[]
---@param is_open fun(option: Option): boolean
---@return Option?
local function leader(options, is_open)
  local best
  for _, option in ipairs(options) do
    local margin = best and best.layout ~= option.layout and best.fits ~= false and WORTHWHILE or 1
    if is_open(option) and (not best or option.step_s * margin < best.step_s) then
      best = option
    end
  end
  return best
end

---Without a pipeline, planning tries every capacity at once.
---@param contest Contest
---@param option Option
local function settle(contest, option)
  local arrangement = plan(contest, option)
  local step_s = arrangement and arrangement.fits and arrangement.step_s or math.huge
  for _, other in ipairs(contest.options) do
    if other == option or other.layout == option.layout and option.layout.pipeline == 1 then
      other.arrangement, other.cuts, other.fits = arrangement, option.cuts, step_s < math.huge
      other.step_s = step_s
    end
  end
end

---@param contest Contest
---@return Arrangement? fastest that fits, or else the smallest that was planned
local function find_winner(contest)
  local fitting, hopeless, smallest = 0, 0, nil
  local function is_open(option)
    if option.step_s == math.huge or option.step_s > (contest.slowest_s or math.huge) then
      return false
    end
    return option.arrangement ~= nil
      or fitting < MOST_PLANNED and not (option.fits == false and hopeless >= MOST_HOPELESS)
  end
  while true do
    local option = leader(contest.options, is_open)
    if not option then
      return smallest
    elseif option.arrangement then
      return option.arrangement
    elseif option.cuts then
      hopeless = hopeless + (option.fits and 0 or 1)
      settle(contest, option)
      fitting = fitting + (option.fits and 1 or 0)
      local planned = option.arrangement
      if planned and not (smallest and smallest.total_bytes <= planned.total_bytes) then
        smallest = planned
      end
    else
      estimate(contest, option)
    end
  end
end

---@param contest Contest
---@param winner Layout
---@return table[]
local function runners_up(contest, winner)
  local list, listed = {}, { [winner] = true }
  local function is_open(option)
    return not listed[option.layout]
  end
  while #list < RUNNERS_UP do
    local option = leader(contest.options, is_open)
    if not option then
      break
    elseif option.cuts then
      listed[option.layout] = true
      list[#list + 1] = { layout = option.layout, step_s = option.step_s, fits = option.fits }
    else
      estimate(contest, option)
    end
  end
  return list
end

---@param job Job
---@param terms Terms
---@return Arrangement? fastest or, if nothing fits and this is no trial, the smallest
local function fastest_for(job, terms)
  local allowed = layouts.allowed(job)
  local contest = with(terms, { job = job, allowed = allowed, options = {} })
  if #allowed == 1 and allowed[1].pipeline == 1 then
    return plan(contest, { layout = allowed[1], cuts = { 0, job.model:planned_layers() } })
  end
  for _, layout in ipairs(allowed) do
    add_options(contest, layout, #allowed > 1 and layout.context * layout.expert > 1)
  end
  local winner = find_winner(contest)
  if winner and winner.fits and terms.mode ~= "trial" then
    winner.runners_up = runners_up(contest, winner.layout)
  end
  return winner
end

---Raises the limit on the host from what it can spare, until a plan is nearly as fast as the fastest and,
---past the first limit, worth its memory. Predictions and trials judge the limits; only a winner is placed.
---@param job Job
---@param terms Terms
---@param fastest? Arrangement
---@return Arrangement? smaller
local function sparing_the_host(job, terms, fastest)
  local spare_bytes = job.device.spare_host_bytes
  if not (spare_bytes and fastest and fastest.fits) then
    return nil
  end
  local limit_bytes, goal_s = spare_bytes, fastest.step_s * WORTH_MORE_HOST
  while limit_bytes < fastest.host_bytes do
    local limited = with(job, { device = with(job.device, { host_capacity_bytes = limit_bytes }) })
    local slowest_s = limit_bytes == spare_bytes and goal_s * WORTH_MORE_HOST or goal_s
    local found = fastest_for(limited, with(terms, { mode = "trial", slowest_s = slowest_s }))
    found = found and found.step_s <= goal_s and fastest_for(limited, terms) or found
    if found and found.fits and found.step_s <= goal_s then
      return found
    elseif found and found.fits and limit_bytes == spare_bytes then
      goal_s = math.min(goal_s, found.step_s / WORTH_MORE_HOST)
    end
    limit_bytes = math.floor(limit_bytes * HOST_LIMIT_GROWTH)
  end
end

---@param job Job
---@param with_dumps? boolean
---@return Arrangement best or, if nothing fits, the smallest
function arrange.run(job, with_dumps)
  local mode = with_dumps and "dumped" or "checked"
  local terms = { mode = mode, wholes = {}, wholes_mode = mode }
  -- Trials are remembered for one layout, so there the fastest need not be placed unless it wins.
  local trial = #layouts.allowed(job) == 1 and layouts.allowed(job)[1].pipeline == 1
    and fastest_for(job, with(terms, { mode = "trial" })) or nil
  local chosen = sparing_the_host(job, terms, trial)
  if not chosen then
    local fastest = assert(fastest_for(job, terms))
    chosen = sparing_the_host(job, terms, fastest) or fastest
  end
  return with_least(job, chosen)
end

---@param job Job
---@param like Arrangement of a job with the same ranks and layers, whose layout is kept
---@return { fits: boolean, total_bytes: integer } least
function arrange.smallest(job, like)
  local fits, total_bytes = true, 0
  for _, stage in ipairs(stages.cut(like.layout, like.cuts)) do
    local derived = search.derive(job, stage, "checked")
    local least = search.smallest(job, stage, derived)
    least.graph:release()
    derived.graph:release()
    fits, total_bytes = fits and least.fits, math.max(total_bytes, least.total_bytes)
  end
  return { fits = fits, total_bytes = total_bytes }
end

return arrange
