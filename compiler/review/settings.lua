-- The settings that differ between two plans, under the keys that --set takes.
local files = require "native.files"
local flat = require "host.flat"
local folders = require "plan.adapter_folders"
local manifests = require "plan.manifest"

local settings = {}

---@class Reviewed
---@field path string its folder is where the manifest's paths start
---@field manifest table
---@field programs Graph[]

local SPANS = { "train.schedule.warmup", "train.schedule.decay", "train.eval_every", "train.save_every" }
local RENAMED = {
  ["model.id"] = "model.source", ["model.folder"] = "model.source",
  ["loss.teacher.id"] = "loss.teacher.source", ["loss.teacher.folder"] = "loss.teacher.source",
}

-- By a key or its nearest listed parent. Whatever is not listed bears on learning.
local BEARINGS = {
  precision = "execution", hardware = "execution", parallel = "execution", execution = "execution",
  output = "other", ["train.eval_every"] = "other", ["train.save_every"] = "other", ["train.keep"] = "other",
  data = "tokens", ["loss.on"] = "tokens", ["model.chat_template"] = "tokens", ["data.shuffle"] = "learning",
}

---@param key string?
---@param manifest table
---@return "learning"|"tokens"|"execution"|"other"
function settings.bearing(key, manifest)
  if not key or key == "train.eval_every" and manifest.training.best then -- it says which steps compete
    return "learning"
  end
  return BEARINGS[key] or settings.bearing(key:match "^(.*)%.", manifest)
end

---Puts a span back into the form that a recipe gives it.
---@param values table<string, any>
---@param key string
local function join_span(values, key)
  local function take(unit)
    local amount = values[key .. "." .. unit]
    values[key .. "." .. unit] = nil
    return amount
  end
  local steps, fraction, epochs, minutes = take "steps", take "fraction", take "epochs", take "minutes"
  values[key] = steps or fraction and ("%.12g%%"):format(100 * fraction) or epochs and "epoch"
    or minutes and ("%.12gmin"):format(minutes)
end

---A saved adapter's own settings hold, whatever the recipe's defaults are.
---@param values table<string, any>
---@param adapter Adapter
local function resolve_adapter(values, adapter)
  local prefix = "adapters." .. adapter.name .. "."
  values[prefix .. "name"] = nil
  if adapter.saved then
    values[prefix .. "rank"], values[prefix .. "dropout"] = adapter.targets[1].rank, adapter.dropout
    values[prefix .. "alpha"], values[prefix .. "targets"] = nil, nil
    values[prefix .. "hash"] = adapter.hash
  end
end

---@param plan Reviewed
---@param path string as the manifest has it
---@return string
local function place_of(plan, path)
  return files.absolute(files.join(files.folder(plan.path), path))
end

---Follows no link inside the recipe's folder, since a plan that was copied elsewhere cannot.
---@param plan Reviewed
---@param path string as the manifest has it
---@return string
local function from_recipe(plan, path)
  local home = plan.manifest.origin.folder
  if home == "." or path:find "^/" then
    return path
  elseif path:sub(1, #home + 1) == home .. "/" then
    return path:sub(#home + 2)
  end
  return files.relative(place_of(plan, path), place_of(plan, home))
end

---@param convert fun(plan: Reviewed, path: string): string
---@param plan Reviewed
---@param paths string|string[]
---@return string|string[]
local function converted(convert, plan, paths)
  if type(paths) == "string" then
    return convert(plan, paths)
  end
  local results = {}
  for index, path in ipairs(paths) do
    results[index] = convert(plan, path)
  end
  return results
end

---@param plan Reviewed
---@return table<string, any> values with paths as the recipe's folder sees them
---@return table<string, any> places the paths alone, in full
function settings.values_of(plan)
  local manifest, values, places = plan.manifest, {}, {}
  for key, value in pairs(flat.of(manifest.recipe)) do
    local name = RENAMED[key] or key:gsub("%.kind$", "")
    values[name] = value
    if manifests.PATH_KEYS[key:match "[^.]*$"] then
      values[name], places[name] = converted(from_recipe, plan, value), converted(place_of, plan, value)
    end
  end
  for _, key in ipairs(SPANS) do
    join_span(values, key)
  end
  for _, adapter in ipairs(manifest.adapters) do
    resolve_adapter(values, adapter)
  end
  for prefix, model in pairs { model = manifest.model, ["loss.teacher"] = manifest.teacher } do
    for key, value in pairs(model.effective_config) do
      values[prefix .. ".config." .. key] = value
    end
    values[prefix .. ".commit"] = model.commit
  end
  for axis, size in pairs(type(manifest.recipe.parallel) == "table" and manifest.recipe.parallel or {}) do
    values["parallel." .. axis] = size > 1 and size or nil -- a plan from before an axis lacks it
  end
  return values, places
end

---@param _ Reviewed
---@param path string
---@return string
local function public_path(_, path)
  return folders.public(path)
end

---What a run records of its recipe. Its stamp has the model's config already.
---@param plan Reviewed
---@return table<"learning"|"other", table<string, any>>
function settings.by_bearing(plan)
  local groups, values, places = { learning = {}, other = {} }, settings.values_of(plan)
  for key, value in pairs(values) do
    value = places[key] and converted(public_path, plan, value) or value
    -- A key must not change groups from run to run, or a refusal would call it unset.
    local bearing = key == "train.eval_every" and "learning" or settings.bearing(key, plan.manifest)
    if key ~= "output" and not key:find "^model%.config%." then
      groups[(bearing == "learning" or bearing == "tokens") and "learning" or "other"][key] = value
    end
  end
  return groups
end

---A path is unchanged if both recipes spell it alike, as in two copies of a project, or if it leads to the
---same place. The default output follows the recipe's name, which is no setting.
---@param a Reviewed
---@param b Reviewed
---@return Change[]
function settings.changes(a, b)
  local before, old_places = settings.values_of(a)
  local after, new_places = settings.values_of(b)
  for key, place in pairs(old_places) do
    if flat.equal(place, new_places[key]) then
      after[key] = before[key]
    end
  end
  if a.manifest.origin.default_output and b.manifest.origin.default_output then
    after.output = before.output
  end
  return flat.changes(before, after)
end

return settings
