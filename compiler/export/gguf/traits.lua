-- What a model is like, learned by watching its family build it. So a config's spellings and defaults are
-- read in one place, and an export describes the model that was trained.
local forward = require "serve.forward"
local graphs = require "native.graph"
local with = require "host.with"

---@class LayerTraits
---@field recurs? boolean it has no attention
---@field scale? number of attention's scores
---@field window? integer
---@field head_size? integer
---@field key_heads? integer
---@field inner? integer of its MLP
---@field routes? boolean
---@field shares_keys? boolean with an earlier layer
---@field cap? number
---@field rope? Rope of q

---@class Parameter
---@field module string
---@field suffix string ".weight" or ".bias"; empty for a tensor with a name of its own, which is `module`
---@field rows integer
---@field columns integer
---@field is_vector boolean or a bias for each expert
---@field experts? integer of a stack, which has a block of rows for each
---@field transposed? boolean in the files
---@field stored? string its name there, if it has another

---@class MixtureTraits: ExpertsOptions
---@field experts integer
---@field chosen integer
---@field inner integer
---@field normalize? boolean

---@class Traits
---@field parameters Parameter[] in the model's order
---@field layers LayerTraits[]
---@field width integer
---@field inner? integer
---@field heads integer
---@field key_heads integer
---@field head_size integer
---@field activation string
---@field eps number
---@field centered? boolean the norms are LayerNorms
---@field plus_one table<string, boolean> the norms that multiply by 1 + weight
---@field cap? number of the logits
---@field taps? integer of its convolutions
---@field delta? { key_heads: integer, heads: integer, key_size: integer, value_size: integer }
---@field mixture? MixtureTraits
local Traits = {}
Traits.__index = Traits

---@param key string of a layer's traits
---@param preferred? integer if several would do
---@return integer? period such that all but the last of every so many layers have that trait
function Traits:period(key, preferred)
  for candidate = 0, #self.layers + 1 do
    local period = candidate > 0 and candidate or preferred or 1
    local holds = true
    for number, layer in ipairs(self.layers) do
      holds = holds and (layer[key] == nil) == (number % period == 0)
    end
    if holds then
      return period
    end
  end
end

---@param traits Traits
---@return table<string, function> watchers by the builder's method, whose result and arguments each gets
local function watchers_for(traits)
  local ropes, rope, routing, read_keys, watch = {}, nil, {}, {}, {}
  function watch.tensor(_, name, role, rows, columns, options)
    local suffix = name:match "%.weight$" or name:match "%.bias$" or ""
    local module = name:sub(1, #name - #suffix)
    table.insert(traits.parameters, {
      module = module, suffix = suffix, rows = rows, columns = columns, transposed = options.transposed,
      is_vector = rows == 1 or role == "bias",
    })
  end
  function watch.stored_in(_, _, names, experts)
    local parameter = traits.parameters[#traits.parameters]
    parameter.stored, parameter.experts = names[1], experts
  end
  function watch.route(_, logits, chosen, options)
    routing = { experts = logits.columns, chosen = chosen, normalize = options.normalize }
  end
  function watch.experts(_, _, _, inner, _, options)
    traits.mixture = with(with(routing, options), { inner = inner })
    traits.activation, traits.layers[#traits.layers].routes = options.activation or "silu", true
  end
  function watch.rmsnorm(_, module, _, eps, options)
    traits.eps, traits.plus_one[module] = eps, options and options.plus_one
  end
  function watch.layernorm(_, _, _, eps)
    traits.eps, traits.centered = eps, true
  end
  function watch.activation(_, name, x)
    if name ~= "sigmoid" then -- which gates, and is no MLP's
      local layer = traits.layers[#traits.layers]
      traits.activation, traits.inner, layer.inner = name, x.columns, layer.inner or x.columns
    end
  end
  function watch.rope_table(angles, _, given)
    ropes[angles] = given
  end
  function watch.rope(_, _, angles)
    rope = rope or ropes[angles]
  end
  function watch.attention(_, q, k, _, options)
    local size = options.head_size
    traits.heads, traits.key_heads, traits.head_size = q.columns // size, k.columns // size, size
    table.insert(traits.layers, {
      scale = options.scale or size ^ -0.5, window = options.window, cap = options.cap, rope = rope,
      head_size = size, key_heads = traits.key_heads, shares_keys = read_keys[k],
    })
    rope, read_keys[k] = nil, true
  end
  function watch.convolution(_, _, _, taps)
    traits.taps, traits.layers[#traits.layers + 1] = taps, { recurs = true }
  end
  function watch.delta_rule(values, _, qkv, a, _, sizes)
    local key_heads = (qkv.columns - values.columns) // (2 * sizes.key_size)
    traits.delta = with(sizes, { key_heads = key_heads, heads = a.columns })
  end
  return watch
end

---@param model Model
---@return Traits
return function(model)
  local traits = setmetatable({ parameters = {}, layers = {}, plus_one = {} }, Traits)
  local graph = graphs.new(forward.NO_ROWS, "f32", "f32", 0)
  local g = model:builder(graph)
  for name, watch in pairs(watchers_for(traits)) do
    local method = g[name]
    g[name] = function(self, ...)
      local result = method(self, ...)
      watch(result, ...)
      return result
    end
  end
  local hidden, head = model.family(g, model.config)
  traits.width, traits.cap = hidden.columns, head.cap
  graph:release()
  return traits
end
