local graphs = require "native.graph"
local hub = require "hub"
local planner = require "planner"
local recipes = require "frontend.recipe"
local system = require "native.system"

---@type Command
return {
  summary = "download a job's model into the Hugging Face cache",
  operands = { "RECIPE_OR_PLAN" },
  flags = {},
  run = function(options, path)
    local model, place
    if planner.is_plan(path, options.set) then
      local planned = graphs.read_plan(path).model
      model, place = { id = planned.id, revision = planned.commit, weights = planned.weights }, path
    else
      local recipe = recipes.load(path, options.set)
      model, place = recipe.settings.model, recipe.where "model"
    end
    if not model.id then
      return system.print "The model is a folder, so there is nothing to fetch.\n"
    end
    local source = hub.locate(model, place)
    source:file "tokenizer.json"
    source:file "chat_template.jinja"
    if model.weights ~= "random" then
      source:fetch_weights()
    end
    system.print(("%s is in %s\n"):format(model.id, source.folder))
  end,
}
