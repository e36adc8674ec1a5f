-- The difference of two plans, as data: a verdict, the changed settings by their bearing, and their effects.
local flat = require "host.flat"
local graphs = require "native.graph"
local json = require "native.json"
local settings = require "review.settings"
local summaries = require "plan.summary"
local targets = require "review.targets"
local values = require "recipe.values"

---@class Difference
---@field verdict "learning"|"execution"|"other"|"nothing" the weightiest kind of change
---@field learning Change[]
---@field execution Change[]
---@field other Change[] settings that alter neither
---@field targets { adapter: string, added: string[], removed: string[] }[]
---@field effects Change[]
---@field notes string[]
---@field fingerprints table<"before"|"after", { learning: string, execution: string }>

-- The figures that follow from the settings, in the order shown.
local FIGURES = {
  model = { "parameters.total", "parameters.trainable", "steps" },
  data = {
    "warmup_steps", "decay_steps", "data.examples", "data.tokens", "data.trained_tokens",
    "data.eval_examples",
  },
  execution = {
    "device", "fits", "total_bytes", "capacity_bytes", "host_bytes", "host_capacity_bytes",
    "predicted_tokens_per_s", "predicted_seconds",
  },
}

local NOTES = {
  rows = "The data is not here, so its rows and any format function were not compared.",
  folder = "The %s is another folder. Plans do not identify a folder's weights, so they may differ.",
  fp8 = "8-bit arithmetic changes what is learned. Checkpoints still resume in any precision.",
  program = "The choices are equal but the instructions are not, as when qlc's version differs.",
}

---@param manifest table
---@return table<string, any>
local function figures_of(manifest)
  local summary = manifest.summary
  local figures = flat.of(summary)
  for key, value in pairs(summaries.fullest(summary)) do
    figures[key == "name" and "device" or key] = value
  end
  figures["choices.share_prefixes"] = summary.choices.share_prefixes or false
  figures.warmup_steps, figures.decay_steps = manifest.training.warmup_steps, manifest.training.decay_steps
  return figures
end

---@param changes Change[]
---@param key string
---@param before any
---@param after any
local function add_change(changes, key, before, after)
  if not flat.equal(before, after) then
    changes[#changes + 1] = { key = key, before = before, after = after }
  end
end

---@param effects Change[]
---@param old table
---@param new table
---@param learning_only? boolean
local function add_effects(effects, old, new, learning_only)
  local before, after = figures_of(old), figures_of(new)
  local function add(keys)
    for _, key in ipairs(keys) do
      add_change(effects, key, before[key], after[key])
    end
  end
  add(FIGURES.model)
  add(new.summary.data.assumed and {} or FIGURES.data)
  if not learning_only then
    add(flat.keys(flat.of { choices = old.summary.choices }, flat.of { choices = new.summary.choices }))
    add(FIGURES.execution)
  end
end

---An adapter is followed by its place in the list, so that a renamed one is still compared.
---@param difference Difference
---@param before Adapter[]
---@param after Adapter[]
local function add_adapters(difference, before, after)
  for index = 1, math.min(#before, #after) do
    local old, new = before[index], after[index]
    local added, removed = targets.only_in(new, old), targets.only_in(old, new)
    if #added + #removed > 0 then
      table.insert(difference.targets, { adapter = new.name, added = added, removed = removed })
    end
    add_change(difference.effects, new.name .. ".scaling", old.targets[1].scale, new.targets[1].scale)
  end
end

---@param a table
---@param b table
---@return boolean whether b's learning fingerprint is a's, or the one that a's family file once gave
local function is_equivalent(a, b)
  local same_type = a.model.effective_config.dtype == b.model.effective_config.dtype
  return a.fingerprints.learning == b.fingerprints.learning
    or same_type and values.is_listed(b.fingerprints.learning, a.equivalents)
end

---What the learning fingerprint cannot see is taken to matter.
---@param changes Change[]
---@param old table
---@param new table
---@param notes string[]
---@return boolean
local function learning_changed(changes, old, new, notes)
  local changed, assumed = not (is_equivalent(old, new) or is_equivalent(new, old)), new.summary.data.assumed
  notes[#notes + 1] = assumed and NOTES.rows or nil
  for _, change in ipairs(changes) do
    local bearing = settings.bearing(change.key, new)
    local moved = change.key:match "^(model)%.source$" or change.key:match "^loss%.(teacher)%.source$"
    if new[moved] and not (changed or new[moved].commit or new[moved].weights) then
      changed, notes[#notes + 1] = true, NOTES.folder:format(moved)
    end
    changed = changed or assumed and (bearing == "tokens" or bearing == "learning")
  end
  return changed
end

---@param a Reviewed
---@param b Reviewed
---@param learning boolean whether it changed
---@param notes string[]
---@return boolean
local function execution_changed(a, b, learning, notes)
  if a.manifest.fingerprints.execution ~= b.manifest.fingerprints.execution then
    return true
  end
  local recompiled = not learning and graphs.encode_plan({}, a.programs) ~= graphs.encode_plan({}, b.programs)
  notes[#notes + 1] = recompiled and NOTES.program or nil
  return recompiled
end

---Either both plans have seen their data, or neither has.
---@param a Reviewed
---@param b Reviewed
---@param learning_only? boolean
---@return Difference
return function(a, b, learning_only)
  local old, new, changes, notes = a.manifest, b.manifest, settings.changes(a, b), {}
  local learning = learning_changed(changes, old, new, notes)
  local fp8 = (old.device.precision == "fp8") ~= (new.device.precision == "fp8")
  notes[#notes + 1] = fp8 and NOTES.fp8 or nil
  local execution = not learning_only and execution_changed(a, b, learning, notes)
  local difference = {
    learning = {}, execution = {}, other = {}, targets = {}, effects = {}, notes = notes,
    fingerprints = json.object({ before = old.fingerprints, after = new.fingerprints }, { "before" }),
  }
  -- A setting of a kind that did not change was only spelled another way.
  local tokens = learning and (old.tokens.hash ~= new.tokens.hash or new.summary.data.assumed)
  local groups = {
    learning = learning and "learning", tokens = tokens and "learning", execution = execution and "execution",
  }
  for _, change in ipairs(changes) do
    local group = fp8 and change.key == "precision" and "learning"
      or groups[settings.bearing(change.key, new)] or "other"
    if group == "learning" or not learning_only then
      table.insert(difference[group], change)
    end
  end
  add_change(difference.learning, "tokens.hash", old.tokens.hash, new.tokens.hash)
  add_adapters(difference, old.adapters, new.adapters)
  add_effects(difference.effects, old, new, learning_only)
  difference.verdict = (learning or fp8) and "learning" or execution and "execution"
    or #difference.other + #difference.effects > 0 and "other" or "nothing"
  return difference
end
