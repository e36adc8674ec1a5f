-- What eval, generate and export work on: a recipe or a plan, with its adapters as training left them.
local files = require "native.files"
local flags = require "serve.flags"
local graphs = require "native.graph"
local json = require "native.json"
local manifests = require "plan.manifest"
local plans = require "plan"
local problem = require "host.problem"
local provenance = require "serve.provenance"
local recipes = require "recipe"
local with = require "host.with"

local subjects = {}

---@type Flag[]
subjects.FLAGS = {
  { name = "--checkpoint", value = "STEP", help = "take the adapters of this checkpoint, or of the 'last'" },
  { name = "--base", help = "take the base model, without any adapter" },
  { name = "--output", value = "DIR", help = "the run's output is here, instead of the recipe's" },
  { name = "--model", value = "DIR", help = "read the model from here" },
  { name = "--adapter", value = "NAME=DIR", repeats = true, help = "read this adapter from here" },
}

---@class Subject
---@field recipe Recipe as it stands, but for --model
---@field start Recipe with the adapters as they were before step 1
---@field trained Recipe with each of them saved and frozen
---@field origins Origin[] of the adapters that come from the run's output
---@field given table<string, string> the folders of the others that --adapter names
---@field unquantizes? boolean --model names the original of a checkpoint that may have been quantized
---@field step? integer of the checkpoint
---@field manifest? table of the plan
---@field tokens_path? string of the plan

---A plan holds its recipe's settings, template and family, and where the results of earlier recipes lie.
---@param path string
---@param manifest table
---@return Recipe
local function recipe_of_plan(path, manifest)
  local function locate(planned)
    return files.join(files.folder(path), planned)
  end
  local settings = manifests.with_paths(manifest.recipe, locate)
  settings.model.revision, settings.model.carried_text = manifest.model.commit, manifest.model.family_text
  local teacher = settings.loss.teacher
  if teacher then
    teacher.revision, teacher.carried_text = manifest.teacher.commit, manifest.teacher.family_text
  end
  local template, _, texts = settings.model.chat_template, next(manifest.adapter_files)
  if template and template.file and texts and texts["chat_template.jinja"] then
    settings.model.chat_template = { text = texts["chat_template.jinja"] }
  end
  for _, adapter in ipairs(settings.adapters) do
    local saved = manifest.saved_adapters[adapter.name]
    adapter.from, adapter.result = saved and locate(saved.folder), nil
  end
  return {
    file = path, name = path, overrides = {}, settings = settings,
    where = function() return path end, given = function() return false end,
  }
end

---@param recipe Recipe
---@param assignments string[] each NAME=DIR
---@return table<string, string> folders by the adapter's name
local function given_folders(recipe, assignments)
  local known, folders = {}, {}
  for _, adapter in ipairs(recipe.settings.adapters) do
    known[adapter.name] = true
  end
  for _, assignment in ipairs(assignments) do
    local name, folder = assignment:match "^([^=]+)=(.+)$"
    if not known[name or ""] then
      local format = "--adapter takes NAME=DIR, not '%s'; the adapters of %s are: %s"
      flags.misuse(format, assignment, recipe.file, table.concat(json.keys(known), ", "))
    end
    folders[name] = folder
  end
  return folders
end

---@param output string
---@return integer[] steps rising
local function checkpoint_steps(output)
  local steps = {}
  for _, name in ipairs(files.list(files.join(output, "checkpoints"))) do
    steps[#steps + 1] = math.tointeger(tonumber(name:match "^step%-(%d+)$"))
  end
  table.sort(steps)
  return steps
end

---@param output string
---@param step integer
---@return string
local function checkpoint_folder(output, step)
  return files.join(output, ("checkpoints/step-%d"):format(step))
end

---@param output string
---@param options table<string, any>
---@return integer?
local function chosen_step(output, options)
  if not options.checkpoint then
    return nil
  end
  local steps = checkpoint_steps(output)
  local wanted = options.checkpoint == "last" and steps[#steps]
    or options.checkpoint ~= "last" and flags.read(options, "checkpoint", { kind = "integer", min = 1 })
  for _, step in ipairs(steps) do
    if step == wanted then
      local damage = files.damage(checkpoint_folder(output, step), "state.json")
      return damage and problem.raise(damage, "this checkpoint is damaged, so choose another step") or step
    end
  end
  local format = #steps == 0 and "there is no checkpoint" or "step %d has no checkpoint; these steps do: %s"
  return problem.raise(output, format, wanted, table.concat(steps, ", "))
end

---@param output string
---@param step? integer
---@param name string
---@return string
local function trained_folder(output, step, name)
  local folder = files.join(step and checkpoint_folder(output, step) or output, name)
  if not files.is_folder(folder) then
    local remedy = not step and #checkpoint_steps(output) > 0 and "take --checkpoint last, or finish the run"
      or "train it, or name the run's folder with --output"
    problem.raise(folder, "there is no trained adapter here; %s", remedy)
  end
  return folder
end

---These commands write nothing to the output, so their adapters may come from it.
---@param recipe Recipe
---@param adapters table[]
---@return Recipe
local function with_adapters(recipe, adapters)
  local settings = with(recipe.settings, { adapters = adapters, output = "/dev/null" })
  return with(recipe, { settings = settings, given = function() return false end })
end

---@param subject Subject
---@param recipe Recipe
---@param options table<string, any>
local function choose_adapters(subject, recipe, options)
  local output, given = options.output or recipe.settings.output, given_folders(recipe, options.adapter)
  local start, trained = {}, {}
  subject.step, subject.origins, subject.given = chosen_step(output, options), {}, given
  local checkpoint = subject.step and checkpoint_folder(output, subject.step)
  for index, adapter in ipairs(options.base and {} or recipe.settings.adapters) do
    local folder = given[adapter.name]
    if adapter.trainable then -- what a run saves has the recipe's `scale` in its alpha
      if not folder then
        folder = trained_folder(output, subject.step, adapter.name)
        subject.origins[#subject.origins + 1] = provenance.find(adapter.name, output, checkpoint)
      end
      start[index] = with(adapter, {})
      trained[index] = with(adapter, { from = folder, result = false, scale = 1 })
    else
      start[index] = with(adapter, folder and { from = folder, result = false } or {})
      trained[index] = with(start[index], {})
    end
    start[index].trainable, trained[index].trainable = false, false
  end
  subject.start, subject.trained = with_adapters(recipe, start), with_adapters(recipe, trained)
end

---@param path string
---@param options table<string, any>
---@param overrides table settings that take the place of the recipe's
---@return Subject
function subjects.open(path, options, overrides)
  if options.base and (options.checkpoint or #options.adapter > 0) then
    flags.misuse "--base takes no adapter, so it excludes --checkpoint and --adapter"
  end
  local subject = {}
  local recipe ---@type Recipe
  if plans.is_plan(path, options.set) then
    subject.manifest, subject.tokens_path = graphs.read_plan(path), options.tokens or path .. ".tokens"
    recipe = recipe_of_plan(path, subject.manifest)
  elseif options.tokens then
    flags.misuse "--tokens goes with a plan; a recipe names its own data"
  else
    recipe = recipes.load(path, options.set)
  end
  if options.model then
    recipe.settings.model = with(recipe.settings.model, { folder = options.model, id = false })
  end
  if options.teacher then
    local loss = recipe.settings.loss
    loss.teacher = loss.teacher and with(loss.teacher, { folder = options.teacher, id = false })
      or flags.misuse("--teacher is for the loss distill, and %s has %s", path, loss.kind)
  end
  subject.recipe, subject.unquantizes = recipe, options.model and options["original-weights"]
  choose_adapters(subject, with(recipe, { settings = with(recipe.settings, overrides) }), options)
  return subject
end

---@param subject Subject
---@return string
function subjects.describe(subject)
  local names = {}
  for index, adapter in ipairs(subject.trained.settings.adapters) do
    names[index] = adapter.from or adapter.name
  end
  return #names == 0 and "The base model" or table.concat(names, " + ")
end

return subjects
