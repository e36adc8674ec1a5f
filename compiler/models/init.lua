-- Finds a recipe's model and its family, and builds its forward graph with a loss on top.
local builder = require "graph.builder"
local configs = require "models.config"
local families = require "models.families"
local graphs = require "native.graph"
local hub = require "hub"
local json = require "native.json"
local losses = require "losses"
local problem = require "host.problem"
local quantization = require "models.quantization"
local tensor_names = require "models.tensor_names"
local unread = require "models.unread"
local with = require "host.with"

local models = { TEACHER_PREFIX = "teacher/" } -- of its modules' names in a graph

local DTYPES = { bfloat16 = "bf16", float16 = "f16", float32 = "f32" }

---@class Scoring
---@field labels string[]
---@field stored boolean the checkpoint has a head for as many

---@class Model
---@field source Source
---@field config Config
---@field random boolean
---@field linears Linear[]
---@field quantized? Quantized[] the weights that its checkpoint holds quantized
---@field embeddings Value
---@field head Value the one that predicts tokens
---@field scoring? Scoring if the recipe's loss has a score head in its place
---@field plain_norms Replaceable[]
---@field parameters integer
---@field layer_count integer
---@field vocabulary integer
---@field max_length? integer of an example, if positions are learned
---@field long_above? integer the length beyond which an example's positions rotate otherwise
---@field recurs? boolean some layers carry a state along the tokens
---@field renames Rename[]
---@field tensors table<string, boolean> the names of those that it reads
---@field multimodal? boolean transformers' model has more parts than this one
---@field tied boolean whether the head is the embeddings
---@field tie? { head: string, embeddings: string } the two tensors' names, if it is the config that ties them
---@field file? FamilyFile the user's own
---@field family Family
---@field private stored_names? table<string, true>
---@field mixture? boolean it has routed experts
---@field teacher? Model the loss's, once job/teachers.lua has opened it
local Model = {}
Model.__index = Model

---@param g Builder
---@param inputs { hidden: Value, head: Value, teacher: Predictor? }
---@param settings { kind: string }
local function add_loss(g, inputs, settings)
  local loss, fields = losses.find(settings), {}
  g:within ""
  for _, field in ipairs(loss.fields or {}) do
    fields[field.name] = g:field(field)
  end
  loss.build(g, with(inputs, { fields = fields }), settings)
end

---@param config Config
---@param labels string[]
---@return Scoring
local function scoring_of(config, labels)
  local names = #json.keys(config:section("id2label").values)
  local stored = json.encode(config:get "architectures" or {}):find "ForSequenceClassification" ~= nil
    and #labels == (config:get "num_labels" or names > 0 and names or 2)
  return { labels = labels, stored = stored }
end

---As in transformers, weights are quantized from the config's type; fp32 training keeps whatever is stored.
---@param compute string
---@return string
function Model:stored_type(compute)
  local declared = DTYPES[self.config:get "dtype" or self.config:get "torch_dtype" or ""]
  self.config:record("dtype", declared or "f32", "f32")
  return compute ~= "f32" and declared or "f32"
end

---@param graph Graph
---@return Builder
function Model:builder(graph)
  local g = builder.new(graph, self.random and self.config:number("initializer_range", 0.02) or nil)
  function g.stored_names()
    if not self.stored_names then -- a damaged file is for whatever loads it to report
      local is_sound, names = pcall(tensor_names.read, { source = self.source, renames = g.renames })
      self.stored_names = is_sound and not self.random and names or {}
    end
    return self.stored_names
  end
  return g
end

---Its layers run first, while none of the student's activations are saved.
---@param teacher Model
---@param graph Graph
---@return Predictor
local function add_teacher(teacher, graph)
  graph:model("teacher", models.TEACHER_PREFIX, teacher:stored_type(graph:compute()))
  local g = teacher:builder(graph)
  g.teaches = true
  local hidden, head = teacher.family(g, teacher.config)
  return { hidden = hidden, head = with(head, { path = models.TEACHER_PREFIX .. "lm_head" }) }
end

---@param capacity Counts
---@param compute string the type of the arithmetic
---@param seed integer
---@param loss? { kind: string, router_loss?: number, teacher?: table }
---@return Graph
---@return Builder
function Model:build(capacity, compute, seed, loss)
  local graph, teacher = graphs.new(capacity, compute, self:stored_type(compute), seed), nil
  if loss and loss.teacher then
    teacher = add_teacher(assert(self.teacher), graph)
    graph:model("model", "", self:stored_type(compute))
  end
  local g = self:builder(graph)
  g.router_loss = loss and loss.router_loss or 0
  local hidden, head = self.family(g, self.config)
  self.vocabulary = head.rows
  self.embeddings, self.head, self.plain_norms = g.embeddings, head, g.plain_norms
  if self.scoring then
    local std = not self.scoring.stored and self.config:number("initializer_range", 0.02) or nil
    head = g:score_head(head, #self.scoring.labels, std)
  end
  if loss then
    add_loss(g, { hidden = hidden, head = head, teacher = teacher }, loss)
  end
  return graph, g
end

---@return integer layers of a step, in which a teacher's come first
function Model:planned_layers()
  return self.layer_count + (self.teacher and self.teacher.layer_count or 0)
end

---@return table values config.json's, with a vocab_size even where that is nested or left to its default
function Model:text_settings()
  return with(self.config.values, { vocab_size = self.vocabulary })
end

---Learned positions end somewhere, and a lookup past their end would silently give zeros.
---@param recipe Recipe
---@param data Summary
---@param noun string what messages call it
function Model:check_lengths(recipe, data, noun)
  if self.max_length and data.longest > self.max_length then
    local key = recipe.settings.data.kind == "synthetic" and "length" or "max_length"
    local format = "an example has %d tokens, but the %s has only %d positions; set %s = %d"
    local place = recipe.where("data." .. key)
    problem.raise(place, format, data.longest, noun, self.max_length, key, self.max_length)
  end
end

---@param recipe Recipe
---@return Model
function models.open(recipe)
  local source = hub.locate(recipe.settings.model, recipe.where "model")
  local config = configs.read(source:required_file "config.json")
  local random = recipe.settings.model.weights == "random"
  local family, file = families.find(config, recipe)
  local fields = { source = source, config = config, random = random, family = family, file = file }
  local model, labels = setmetatable(fields, Model), losses.find(recipe.settings.loss).labels
  model.scoring = labels and scoring_of(config, labels)
  local one_of_each = { tokens = 1, targets = 1, segments = 1, examples = 1 }
  local graph, g = problem.at(recipe.where "model", model.build, model, one_of_each, "f32", 0)
  graph:release()
  model.linears, model.parameters, model.layer_count = g.linears, g.parameters, g.layer_count
  model.max_length, model.long_above, model.renames = g.max_length, g.long_above, g.renames
  model.recurs = g.recurs
  model.tensors, model.multimodal = g.names, g.linears[1].has_namesakes
  for _, linear in ipairs(g.linears) do
    model.mixture = model.mixture or linear.experts and true
  end
  if (recipe.settings.loss.router_loss or 0) > 0 and not model.mixture then
    local place = recipe.where "loss.router_loss"
    problem.raise(place, "router_loss needs a mixture of experts, but the model is dense")
  end
  model.tied = model.embeddings and model.head.module == model.embeddings.module
  -- A user's family may tie whatever the config says.
  if model.tied and (not model.file or config:get "tie_word_embeddings" ~= false) then
    model.tie = { head = "lm_head.weight", embeddings = model.embeddings.module .. ".weight" }
  end
  model.quantized = quantization.of_checkpoint(model)
  unread.check(model)
  return model
end

return models
