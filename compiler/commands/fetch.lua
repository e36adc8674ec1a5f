local files = require "native.files"
local graphs = require "native.graph"
local hub = require "hub"
local inputs = require "data.inputs"
local mixing = require "data.mixing"
local plans = require "plan"
local recipes = require "recipe"
local system = require "native.system"

local KEYS = { "model", "loss.teacher" }

---@param recipe Recipe
local function fetch_data(recipe)
  for _, source in ipairs(mixing.sources(recipe)) do
    local id = source.settings.data.hub
    if id then
      system.print(("%s is in %s\n"):format(id, files.folder(inputs.locate(source).files[1])))
    end
  end
end

---@param model table its settings
---@param index integer in KEYS
---@param place string
local function fetch_model(model, index, place)
  if not model.id then
    local noun = KEYS[index]:match "%a+$"
    return system.print(("The %s is a folder, so there is nothing to fetch.\n"):format(noun))
  end
  local source = hub.locate(model, place)
  source:file "tokenizer.json"
  source:file "chat_template.jinja"
  if model.weights ~= "random" then
    source:fetch_weights()
  end
  system.print(("%s is in %s\n"):format(model.id, source.folder))
end

---@type Command
return {
  summary = "download a job's model and data set into the Hugging Face cache",
  operands = { "RECIPE_OR_PLAN" },
  flags = {},
  run = function(options, path)
    if plans.is_plan(path, options.set) then
      local manifest = graphs.read_plan(path)
      for index, planned in ipairs { manifest.model, manifest.teacher } do
        fetch_model({ id = planned.id, revision = planned.commit, weights = planned.weights }, index, path)
      end
      return
    end
    local recipe = recipes.load(path, options.set)
    fetch_data(recipe)
    for index, model in ipairs { recipe.settings.model, recipe.settings.loss.teacher } do
      fetch_model(model, index, recipe.where(KEYS[index]))
    end
  end,
}
