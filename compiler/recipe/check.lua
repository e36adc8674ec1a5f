-- Checks a recipe's tree against stdlib.lua, and turns it into plain settings with the defaults filled in.
local counterparts = require "recipe.counterparts"
local json = require "native.json"
local library = require "recipe.library"
local problem = require "host.problem"
local stdlib = require "stdlib"
local suggest = require "host.suggest"
local tree = require "recipe.tree"
local values = require "recipe.values"

---A position in the recipe. `places` is shared, and collects where each given key was written.
---@class RecipeCursor
---@field key string such as "train.optimizer.lr"; "" at the top
---@field name string|integer the key's last part
---@field places table<string, string>

---@type fun(field: SchemaField, node: RecipeNode, cursor: RecipeCursor): any
local check_node

---@param cursor RecipeCursor
---@param name string|integer
---@return RecipeCursor
local function descend(cursor, name)
  local key = cursor.key == "" and tostring(name) or cursor.key .. "." .. name
  return { key = key, name = name, places = cursor.places }
end

---@param node RecipeNode
---@param format string
---@param ... any
local function refuse(node, format, ...)
  problem.raise(node.origin.place, format, ...)
end

---@param field SchemaField
---@param node RecipeNode
---@param cursor RecipeCursor
local function refuse_value(field, node, cursor)
  local found, hint = tree.describe(node), ""
  if type(node.value) == "string" and #node.value > values.MAX_TEXT_BYTES then
    hint = (", which is longer than the limit of %d bytes"):format(values.MAX_TEXT_BYTES)
  elseif type(node.value) == "string" then
    hint = suggest.hint(node.value, field.kind == "span" and { "epoch" } or field.words or {})
  end
  refuse(node, "%s: expected %s, found %s%s", cursor.key, values.expected(field), found, hint)
end

---@param fields table<string, SchemaField>
---@param node RecipeNode
---@param cursor RecipeCursor
local function check_keys(fields, node, cursor)
  local owner = node.constructor or cursor.name
  for _, key in ipairs(library.sorted_keys(node.children)) do
    local child = node.children[key]
    if type(key) ~= "string" then
      refuse(child, "%s: found %s without a key", owner, tree.describe(child))
    elseif not fields[key] then
      local names = json.keys(fields)
      local hint = counterparts[key] and "; " .. counterparts[key] or suggest.hint(key, names)
      refuse(child, "unknown key '%s' in %s%s", key, owner,
        hint ~= "" and hint or "; the keys are " .. table.concat(names, ", "))
    end
  end
end

-- What ties a table's settings together, by the table's name.
---@type table<string, fun(settings: table, children: table<string, RecipeNode>, node: RecipeNode)>
local finish = {}

function finish.model(settings, children)
  settings.folder, settings.id = settings.source.folder, settings.source.id
  settings.kind, settings.source = nil, nil
  if settings.folder and settings.revision ~= stdlib.constructors.model.fields.revision.default then
    refuse(children.revision, "model.revision is for hub models, and %s is a folder", settings.folder)
  end
  settings.revision = settings.id and settings.revision
end

function finish.train(settings, children)
  if children.steps and children.epochs then
    refuse(children.steps, "give train.steps or train.epochs, not both")
  elseif settings.patience and not settings.best then
    refuse(children.patience, 'train.patience needs a metric to watch, as in best = "eval_loss"')
  end
  settings.epochs = not settings.steps and settings.epochs or nil
end

function finish.dataset(settings, children, node)
  local hub_key = settings.revision and "revision" or settings.subset and "subset"
  if settings.files and settings.hub then
    refuse(children.hub, "give files or data.hub, not both")
  elseif not settings.files and not settings.hub then
    refuse(node, "dataset lacks 'files': a path, a list of paths, or else hub = ID")
  elseif hub_key and not settings.hub then
    refuse(children[hub_key], "data.%s is for hub data sets", hub_key)
  elseif settings.eval_split and (settings.eval or settings.holdout > 0) then
    refuse(children.eval_split, "give only one of data.eval_split, data.eval and data.holdout")
  elseif settings.eval and settings.holdout > 0 then
    refuse(children.eval, "give data.eval or data.holdout, not both")
  elseif settings.holdout > 1 and settings.holdout % 1 ~= 0 then
    local format = "data.holdout: expected a fraction below 1 or a count, found %s"
    refuse(children.holdout, format, settings.holdout)
  elseif (settings.max_prompt_length or 0) >= (settings.max_length or math.huge) then
    local format = "data.max_prompt_length: expected less than the max_length of %d, found %d"
    refuse(children.max_prompt_length, format, settings.max_length, settings.max_prompt_length)
  elseif settings.name == "nll" then
    refuse(children.name, "eval_nll_loss is another metric; give the data another name")
  end
  settings.eval = settings.eval and (settings.eval[2] and settings.eval or settings.eval[1])
end

function finish.mix(settings, children)
  for position, source in ipairs(settings.sources) do
    local given = children.sources.children[position].children or {}
    for _, key in ipairs { "shuffle", "seed", "overlong" } do
      if not given[key] then
        source[key] = settings[key]
      end
    end
    if settings.max_length then
      source.max_length = math.min(source.max_length or settings.max_length, settings.max_length)
    end
    if tonumber(source.name) then
      refuse(given.name, "a number stands for a source's position; give it another name")
    end
    source.name = source.name or tostring(position)
  end
end

function finish.synthetic(settings, children)
  if settings.prompt_length >= settings.length then
    local format = "data.prompt_length: expected less than the length of %d, found %d"
    refuse(children.prompt_length, format, settings.length, settings.prompt_length)
  elseif settings.shared_length > settings.length then
    local format = "data.shared_length: expected at most the length of %d, found %d"
    refuse(children.shared_length, format, settings.length, settings.shared_length)
  end
end

function finish.lora(settings, children)
  if type(settings.from) == "table" then
    settings.result, settings.from = { file = settings.from.file, adapter = settings.from.adapter }, nil
  elseif not (settings.trainable or settings.from) then
    refuse(children.trainable, "a frozen adapter needs `from`: a new one that is never trained does nothing")
  end
end

function finish.gpus(settings, children)
  if settings.per_node and settings.count > settings.per_node and settings.count % settings.per_node ~= 0 then
    local format = "hardware.per_node: %d GPUs do not fill whole nodes of %d"
    refuse(children.per_node, format, settings.count, settings.per_node)
  end
end

function finish.dpo(settings, children)
  if settings.smoothing > 0 and settings.variant ~= "sigmoid" then
    refuse(children.smoothing, 'loss.smoothing is for the variant "sigmoid", not "%s"', settings.variant)
  end
end

function finish.distill(settings, children)
  for _, key in ipairs { "chat_template", "untrained_tokens" } do
    if settings.teacher[key] then
      local format = "loss.teacher.%s: a teacher reads the student's tokens, so set model.%s"
      refuse(children.teacher, format, key, key)
    end
  end
end

function finish.classify(settings, children)
  local seen = {}
  for _, label in ipairs(type(settings.labels) == "table" and settings.labels or {}) do
    if seen[tonumber(label) or label] then
      refuse(children.labels, "loss.labels: %s is listed twice", json.encode(label))
    end
    seen[tonumber(label) or label] = true
  end
end

function finish.recipe(settings, children)
  local loss, optimizer = stdlib.constructors[settings.loss.kind], settings.train.optimizer
  settings.kind, optimizer.lr = nil, optimizer.lr or loss.learning_rate
  for _, data in ipairs(settings.data.sources or { settings.data }) do
    if data.max_prompt_length and not loss.pairs then
      local format = "data.max_prompt_length is for pairs, and the loss %s takes none"
      refuse(children.data.children.max_prompt_length or children.data, format, settings.loss.kind)
    end
    if loss.prompts and (data.overlong == "truncate" or data.overlong == "split") then
      local format = 'overlong = "%s" would cut off the end of a prompt, which %s needs; take "drop"'
      refuse(children.data.children.overlong or children.data, format, data.overlong, settings.loss.kind)
    elseif loss.prompts and data.max_length then
      data.overlong = data.overlong or "drop"
    elseif (loss.pairs or {}).overlong and data.max_length then
      data.overlong = data.overlong or loss.pairs.overlong
    end
  end
  if (loss.pairs or {}).unpaired and settings.train.global_batch == 1 then
    local format = "%s compares each row with others of its step, so train.global_batch must be at least 2"
    refuse(children.train.children.global_batch, format, settings.loss.kind)
  end
  local trains = false
  for _, adapter in ipairs(settings.adapters) do
    trains = trains or adapter.trainable
  end
  if not trains then
    refuse(children.adapters, "every adapter is frozen, so there is nothing to train")
  end
end

---@param fields table<string, SchemaField>
---@param node RecipeNode
---@param cursor RecipeCursor
---@return table
local function check_table(fields, node, cursor)
  check_keys(fields, node, cursor)
  local owner, settings = node.constructor or cursor.name, { kind = node.constructor }
  for _, key in ipairs(json.keys(fields)) do
    local field = fields[key]
    local child = node.children[key] or tree.from_default(field.default)
    if child then
      settings[key] = check_node(field, child, descend(cursor, key))
    elseif field.required then
      refuse(node, "%s lacks '%s': %s", owner, key, values.expected(field))
    end
  end
  if finish[owner] then
    finish[owner](settings, node.children, node)
  end
  return settings
end

---@param field SchemaField
---@param node RecipeNode
---@return boolean
local function is_fitting_list(field, node)
  if not node.children or node.constructor then
    return false
  end
  local keys = library.sorted_keys(node.children)
  for position, key in ipairs(keys) do
    if key ~= position then
      return false
    end
  end
  return #keys >= field.min and #keys <= (field.max or math.huge)
end

---@param field SchemaField
---@param node RecipeNode
---@param cursor RecipeCursor
---@return any[]?
local function check_list(field, node, cursor)
  if not is_fitting_list(field, node) then
    return nil
  end
  local items, taken = {}, {}
  for position, item in ipairs(node.children) do
    local name = field.named_by and tree.item_name(item, field.named_by)
    local item_cursor = descend(cursor, type(name) == "string" and name or position)
    items[position] = check_node(field.item, item, item_cursor)
    if name and taken[name:lower()] then -- some file systems ignore case
      refuse(item, "%s: two are named '%s'; give each its own %s", cursor.key, name, field.named_by)
    end
    taken[name and name:lower() or position] = true
  end
  return items
end

---@param field SchemaField
---@param node RecipeNode
---@param cursor RecipeCursor
---@return any setting nil if the field does not take the value
local function read_node(field, node, cursor)
  if values.is_listed(node.constructor, field.constructors) then
    return check_table(stdlib.constructors[node.constructor].fields, node, cursor)
  elseif field.kind == "choice" then
    return values.is_listed(node.value, field.words) and { kind = node.value } or nil
  elseif values.is_listed(node.value, field.words) and (field.kind == "table" or field.kind == "list") then
    return node.value
  elseif field.kind == "table" then
    return node.children and not node.constructor and check_table(field.fields, node, cursor) or nil
  elseif field.count and not node.children then
    return values.read(field.count, node)
  elseif field.kind == "list" then
    return check_list(field, node, cursor)
  end
  return values.read(field, node)
end

function check_node(field, node, cursor)
  cursor.places[cursor.key] = node.origin and node.origin.place
  local setting = read_node(field, tree.expand(field, node), cursor)
  if setting == nil then
    refuse_value(field, node, cursor)
  end
  return setting
end

---@param recipe RecipeNode
---@return table settings
---@return table<string, string> places by key, for the keys that were given
return function(recipe)
  local cursor = { key = "", name = "recipe", places = { [""] = recipe.origin.place } }
  return check_table(stdlib.constructors.recipe.fields, recipe, cursor), cursor.places
end
