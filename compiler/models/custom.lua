-- A family in a user's file. It runs in the recipe's sandbox, and reaches the builder and the config only
-- through stand-ins that hold their documented methods.
local code_hash = require "models.code_hash"
local library = require "recipe.library"
local problem = require "host.problem"
local sandbox = require "recipe.sandbox"
local source = require "recipe.source"
local suggest = require "host.suggest"
local values = require "recipe.values"

local custom = {}

---A user's file, and what it has read or declared unused as it built the model.
---@class FamilyFile
---@field path string
---@field text string
---@field keys table<string, true> of the config, by path
---@field sections table<string, true> the keys that it has looked inside
---@field tensors table<string, any>
---@field unused { config: string[], g: string[] } patterns of keys and of tensors

local BUILDER_METHODS = {
  "activation", "add", "attention", "convolution", "delta_rule", "dropout", "embed", "embed_positions",
  "head", "layernorm", "layers", "linear", "mul", "part_of_more", "rmsnorm", "rope", "rope_table", "scale",
  "scale_by", "split", "split_heads", "stored_as", "weight", "within", "unused",
  "experts", "gate_rows", "holds", "route",
}
-- By method or library function: the keys of its options, and which argument holds them.
local OPTIONS = {
  attention = { at = 4, "cap", "dropout", "head_size", "scale", "sinks", "window" },
  convolution = { at = 4, "silu" },
  delta_rule = { at = 5, "key_size", "value_size" },
  embed = { at = 3, "wide" },
  experts = { at = 5, "activation", "bias", "clamp", "stored", "transposed" },
  head = { at = 2, "bias", "cap", "scale" },
  layernorm = { at = 4, "bias" },
  linear = { at = 4, "bias", "router", "stored", "transposed" },
  rmsnorm = { at = 4, "head_size", "plus_one", "stored", "weight", "wide" },
  rope_table = {
    at = 2, "frequencies", "growth", "long_above", "long_frequencies", "scale", "theta", "yarn",
  },
  route = { at = 3, "factors", "normalize" },
  weight = { at = 4, "constant", "transposed" },
  ["decoder.attention"] = {
    at = 5, "angles", "bias", "cap", "dropout", "fused", "gated", "head_norm", "head_size", "output",
    "output_bias", "query_angles", "scale", "sinks", "window",
  },
  ["decoder.gated_mlp"] = { at = 5, "activation", "bias", "fused", "names" },
  ["decoder.llama"] = {
    at = 4, "bias", "eps", "fused", "head_norms", "mlp", "mlp_bias", "output_bias", "query_growth",
    "residual_dropout", "root", "rope", "sinks", "tied", "unrotated", "windows",
  },
  ["gemma.layers"] = { at = 4, "global", "head_norms", "period", "root", "score_cap", "sliding" },
  ["rope.read"] = { at = 3, "aliases", "fraction", "layer_type", "original_length", "theta" },
}
local CONFIG_METHODS = {
  "activation", "factors", "flag", "get", "has", "layer_count", "list", "number", "optional_positive",
  "optional_size", "positive", "rate", "record", "refuse", "require_default", "require_head_size", "section",
  "size", "unrecorded", "unused",
}
local GIVES_CONFIG = { section = true, unrecorded = true }
local LIBRARIES = {
  "models.decoder", "models.gemma", "models.gemma4", "models.mixture", "models.recurrent", "models.rope",
}

---@param value any
---@return any copy so that the file cannot change what qlc goes on to use
local function copy_of(value)
  if type(value) ~= "table" then
    return value
  end
  local copy = {}
  for key, item in pairs(value) do
    copy[key] = copy_of(item)
  end
  return copy
end

---A problem becomes a plain error, which the sandbox places at the line of the file that it has reached.
---@param ok boolean
---@param ... any
---@return any ...
local function at_the_files_line(ok, ...)
  if not ok then
    error(problem.is(...) and tostring(...) or ..., 0)
  end
  return ...
end

---@param methods string[]
---@param call fun(method: string, ...): ...
---@return table
local function stand_in(methods, call)
  local object = {}
  for _, method in ipairs(methods) do
    object[method] = function(self, ...)
      assert(self == object, ("call %s with a colon"):format(method))
      return call(method, ...)
    end
  end
  return setmetatable(object, {
    __index = function(_, name)
      error(("there is no method '%s'%s"):format(name, suggest.hint(name, methods)))
    end,
  })
end

---@param declared string[]
---@param prefix string
---@param patterns any
local function declare_unused(declared, prefix, patterns)
  assert(type(patterns) == "table", "unused takes a list of names")
  for _, pattern in ipairs(patterns) do
    assert(type(pattern) == "string", "unused takes a list of names")
    declared[#declared + 1] = prefix .. pattern
  end
end

---Whatever the file reads may shape the model, so even `get` is recorded.
---@param config Config
---@param read table<string, any>
---@param file FamilyFile
---@return table
local function config_for_file(config, read, file)
  return stand_in(CONFIG_METHODS, function(method, key, ...)
    if method == "unused" then
      return declare_unused(file.unused.config, config:path_of "", key)
    end
    local result = config[method](config, key, ...)
    if method == "section" then
      file.sections[config:path_of(key)] = true
    elseif method == "require_default" then
      for name in pairs(key) do
        file.keys[config:path_of(name)] = true
      end
    elseif method ~= "record" and type(key) == "string" then
      read[config:path_of(key)], file.keys[config:path_of(key)] = config.values[key], true
    end
    return GIVES_CONFIG[method] and config_for_file(result, read, file) or copy_of(result)
  end)
end

---@param value any
---@return boolean
local function is_value(value)
  return type(value) == "table" and math.type(rawget(value, "buffer")) == "integer"
end

---@param value any
---@return boolean
local function is_weight(value)
  return is_value(value) and value.module ~= nil
end

---@param name string
---@param ... any its arguments
local function check_options(name, ...)
  local known = OPTIONS[name]
  local options = known and select(known.at, ...)
  for _, key in ipairs(type(options) == "table" and library.sorted_keys(options) or {}) do
    if not values.is_listed(key, known) then
      local hint = suggest.hint(key, known)
      error(("%s has no option '%s'%s"):format(name, key,
        hint ~= "" and hint or "; it has " .. table.concat(known, ", ")))
    elseif key == "rope" then
      check_options("rope.read", nil, nil, options.rope)
    end
  end
end

---@param g Builder
---@param file FamilyFile
---@return table
local function builder_for_file(g, file)
  local function layers(count, x, body)
    return g:layers(count, x, function(input, layer)
      local output = body(input, layer)
      assert(is_value(output), "a layer must return its output")
      assert(output.columns == input.columns, "a layer's output must be as wide as its input")
      return output
    end)
  end
  return stand_in(BUILDER_METHODS, function(method, ...)
    if method == "layers" then
      return layers(...)
    elseif method == "unused" then
      return declare_unused(file.unused.g, "", ...)
    end
    check_options(method, ...)
    if method == "split" then
      assert(is_value((...)) and (...).count == "tokens", "split takes a value with a row for each token")
    elseif method == "embed" then
      assert(is_weight((...)), "embed takes a table from g:weight")
    end
    return at_the_files_line(pcall(g[method], g, ...))
  end)
end

---@param name any
---@return table
local function require_library(name)
  assert(values.is_listed(name, LIBRARIES), "a family can require only " .. table.concat(LIBRARIES, ", "))
  local checked = {}
  for key, original in pairs(require(name)) do
    checked[key] = function(...)
      check_options(name:match "%w+$" .. "." .. key, ...)
      return original(...)
    end
  end
  return checked
end

---@param g Builder
---@param hidden any
---@param head any
local function check_model(g, hidden, head)
  assert(is_value(hidden) and is_value(head), "the function must return the hidden state and the head")
  assert(g.layer_count > 0 and #g.linears > 0, "the model needs g:layers, with a g:linear inside")
  assert(hidden.count == "tokens", "the hidden state must have a row for each token")
  assert(head.columns == hidden.columns, "the head must be as wide as the hidden state")
  assert(is_weight(head), "the head must be a table from g:weight")
  assert(g.embeddings, "the model needs g:embed")
  local format = "the head has %d rows, but %s, the first table that g:embed is given, has %d"
  assert(head.rows == g.embeddings.rows, format:format(head.rows, g.embeddings.module, g.embeddings.rows))
end

---@param path string
---@param place string where the recipe names it
---@param config Config
---@param text? string the file's, if a plan carries it
---@return Family
---@return FamilyFile
function custom.load(path, place, config, text)
  text = text or problem.at(place, source.read, path)
  local file, read = { path = path, text = text, keys = {}, sections = {} }, {}
  config:record("architecture", code_hash.of(text))
  config:record("architecture_reads", read)
  return function(g)
    file.tensors, file.unused = g.names, { config = {}, g = {} }
    local built = sandbox.load(path, function()
      local family = sandbox.run_file(path, text, { require = require_library })
      assert(type(family) == "function", "expected the file to end with `return function(g, config) ... end`")
      local hidden, head = family(builder_for_file(g, file), config_for_file(config, read, file))
      check_model(g, hidden, head)
      return { hidden, head }
    end)
    return built[1], built[2]
  end, file
end

return custom
