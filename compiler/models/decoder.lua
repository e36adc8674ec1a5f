-- The parts that most families share, under the names that Llama gave them.
local configs = require "models.config"
local rope = require "models.rope"
local with = require "host.with"

local decoder = {}

local SLIDING = "sliding_attention"

---@class Sizes
---@field vocabulary integer
---@field width integer
---@field inner integer
---@field layers integer
---@field heads integer
---@field key_heads integer
---@field head_size integer

---@param config Config
---@param defaults? table<string, integer> by key
---@param inner? integer the MLP's size, if the family works that out
---@return Sizes
function decoder.sizes(config, defaults, inner)
  local function size(key, fallback)
    local default = (defaults or {})[key]
    return config:size(key, not config:has(key) and default or fallback)
  end
  local width, heads = size "hidden_size", size "num_attention_heads"
  local sizes = {
    vocabulary = size "vocab_size", width = width,
    inner = inner and config:record("intermediate_size", inner) or size "intermediate_size",
    layers = config:layer_count("num_hidden_layers", (defaults or {}).num_hidden_layers),
    heads = heads, key_heads = size("num_key_value_heads", heads),
    head_size = size("head_dim", width // heads),
  }
  if heads % sizes.key_heads ~= 0 then
    config:refuse("num_key_value_heads", "a divisor of num_attention_heads")
  end
  config:require_head_size("head_dim", sizes.head_size)
  if heads * sizes.head_size > configs.MAX_SIZE then
    config:refuse("num_attention_heads", ("heads of at most %d elements in all"):format(configs.MAX_SIZE))
  end
  return sizes
end

---The language model of a multimodal one, under any of the names that transformers has saved it by.
---@param g Builder
---@param config Config
---@return Config text
---@return string root the path of its embeddings and layers
function decoder.language_model(g, config)
  local root = "model.language_model"
  g:stored_as("language_model.model.", root .. ".")
  g:stored_as("language_model.lm_head.", "lm_head.")
  g:stored_as("language_model.", root .. ".")
  g:part_of_more()
  return config:get "text_config" and config:section "text_config" or config, root
end

---The layers that are not "full_attention", by `layer_types` or, without that key, as `by_default` says.
---@param config Config
---@param sizes Sizes
---@param other? string their type; none if the model lacks the window that they would need
---@param by_default fun(layer: integer): any
---@return table<integer, true?> by layer, from 0
function decoder.layers_of_type(config, sizes, other, by_default)
  local types, chosen, pattern = config:get "layer_types", {}, {}
  local slides = (other or SLIDING) == SLIDING
  for layer = 0, sizes.layers - 1 do
    local kind = type(types) == "table" and #types == sizes.layers and types[layer + 1] or ""
    if types and kind ~= "full_attention" and kind ~= other then
      local format = 'for each layer "full_attention" or%s "%s"'
      config:refuse("layer_types", format:format(slides and ", with a window," or "", other or SLIDING))
    end
    chosen[layer] = (kind == other or not types and by_default(layer)) and true or nil
    pattern[layer + 1] = not chosen[layer] and "f" or slides and "s" or "r"
  end
  config:record("layer_types", table.concat(pattern), slides and ("f"):rep(sizes.layers) or nil)
  return chosen
end

---Each layer's window, as `layer_types` has them or, without that key, as `slides_by_default` says.
---@param config Config
---@param sizes Sizes
---@param window? integer
---@param slides_by_default fun(layer: integer): boolean?
---@return table<integer, integer?> by layer, from 0
function decoder.windows_where(config, sizes, window, slides_by_default)
  local slides = decoder.layers_of_type(config, sizes, window and SLIDING, function(layer)
    return window and slides_by_default(layer)
  end)
  local windows = {}
  for layer in pairs(slides) do
    windows[layer] = window
  end
  return windows
end

---By default the layers from `first` on have a window, but for the last of every `period`.
---@param config Config
---@param sizes Sizes
---@param window? integer
---@param first number
---@param period? integer
---@return table<integer, integer?>
function decoder.windows(config, sizes, window, first, period)
  return decoder.windows_where(config, sizes, window, function(layer)
    return layer >= first and not (period and (layer + 1) % period == 0)
  end)
end

---Qwen's windows: none unless they are switched on, and then from max_window_layers on.
---@param config Config
---@param sizes Sizes
---@param first? integer the default max_window_layers
---@return table<integer, integer?>
function decoder.later_windows(config, sizes, first)
  local slides = config:flag("use_sliding_window", false)
  local window = slides and config:optional_size("sliding_window", 4096) or nil
  return decoder.windows(config, sizes, window, config:unrecorded():number("max_window_layers", first or 28))
end

---@class SelfAttention: AttentionOptions
---@field angles Value|false false for a layer without RoPE
---@field query_angles? Value if q has its own
---@field bias? boolean of q, k and v
---@field output_bias? boolean
---@field output? string the last projection's name, if not o_proj
---@field fused? boolean q, k and v are the columns of qkv_proj
---@field gated? boolean each head of q_proj is followed by a gate for its result
---@field head_norm? fun(module: string, x: Value): Value for q and k

---@param g Builder
---@param sizes Sizes
---@param path string
---@param x Value
---@param options SelfAttention
---@return Value
function decoder.attention(g, sizes, path, x, options)
  local queries, keys = sizes.heads * sizes.head_size, sizes.key_heads * sizes.head_size
  local function project(name, outputs)
    return g:linear(path .. name, x, outputs, { bias = options.bias })
  end
  local q, k, v, gate
  if options.fused then
    q, k, v = g:split(project(".qkv_proj", queries + 2 * keys), queries, keys, keys)
  else
    q = project(".q_proj", options.gated and 2 * queries or queries)
    k, v = project(".k_proj", keys), project(".v_proj", keys)
  end
  if options.gated then
    q, gate = g:split_heads(q, options.head_size)
  end
  if options.head_norm then
    q, k = options.head_norm(path .. ".q_norm", q), options.head_norm(path .. ".k_norm", k)
  end
  g:within(path)
  local angles = options.angles
  if angles ~= false then
    q = g:rope(q, options.query_angles or angles, options.head_size)
    k = g:rope(k, angles, options.head_size)
  end
  local output = path .. "." .. (options.output or "o_proj")
  local attended = g:attention(q, k, v, {
    head_size = options.head_size, scale = options.scale, window = options.window, cap = options.cap,
    dropout = options.dropout, sinks = options.sinks,
  })
  attended = gate and g:mul(g:activation("sigmoid", gate), attended) or attended
  return g:linear(output, attended, sizes.width, { bias = options.output_bias })
end

---@class GatedMlp
---@field activation string
---@field bias? boolean
---@field fused? boolean the gate and up are the columns of gate_up_proj
---@field names? table<string, string> the family's own for its projections, by Llama's

---@param g Builder
---@param sizes Sizes
---@param path string
---@param x Value
---@param options GatedMlp
---@return Value
function decoder.gated_mlp(g, sizes, path, x, options)
  local function project(name, input, outputs)
    name = (options.names or {})[name] or name
    return g:linear(path .. "." .. name, input, outputs, { bias = options.bias })
  end
  local gate, up
  if options.fused then
    gate, up = g:split(project("gate_up_proj", x, 2 * sizes.inner), sizes.inner, sizes.inner)
  else
    gate, up = project("gate_proj", x, sizes.inner), project("up_proj", x, sizes.inner)
  end
  g:within(path)
  return project("down_proj", g:mul(g:activation(options.activation, gate), up), sizes.width)
end

---@param g Builder
---@param embeddings Value
---@param tied boolean
---@return Value weight
local function head_weight(g, embeddings, tied)
  return tied and embeddings or g:weight("lm_head", embeddings.rows, embeddings.columns)
end

---@param g Builder
---@param config Config
---@param embeddings Value
---@param tied_by_default boolean
---@return Value weight
function decoder.head(g, config, embeddings, tied_by_default)
  return head_weight(g, embeddings, config:flag("tie_word_embeddings", tied_by_default))
end

---@class LlamaVariant
---@field root? string the path of the embeddings and the layers, if not "model"
---@field tied? boolean whether the head is the embeddings, if the family reads that itself
---@field eps? number the default
---@field bias? boolean of q, k and v
---@field output_bias? boolean
---@field mlp_bias? boolean
---@field fused? boolean
---@field head_norms? boolean
---@field rope? RopeOptions
---@field query_growth? Growth
---@field unrotated? table<integer, boolean> the layers without RoPE
---@field windows? table<integer, integer?>
---@field residual_dropout? number
---@field sinks? boolean
---@field mlp? fun(path: string, x: Value, layer: integer): Value? in the place of Llama's, if any

---A whole model: an RMS norm before attention and before a gated MLP, in each layer.
---@param g Builder
---@param config Config
---@param sizes Sizes
---@param variant LlamaVariant
---@return Value hidden
---@return Value head
function decoder.llama(g, config, sizes, variant)
  local eps, dropout = config:number("rms_norm_eps", variant.eps or 1e-6), config:rate("attention_dropout", 0)
  local activation = config:activation("hidden_act", "silu")
  local mlp = { activation = activation, bias = variant.mlp_bias, fused = variant.fused }
  local root, waves = variant.root or "model", rope.read(config, sizes.head_size, variant.rope)
  local embeddings = g:weight(root .. ".embed_tokens", sizes.vocabulary, sizes.width)
  local embedded = g:embed(embeddings)
  local angles = g:rope_table(root .. ".rotary_emb", waves)
  local query_angles = variant.query_growth
    and g:rope_table(root .. ".rotary_emb", with(waves, { growth = variant.query_growth }))

  local function head_norm(module, x)
    return g:rmsnorm(module, x, eps, { head_size = sizes.head_size })
  end
  local hidden = g:layers(sizes.layers, embedded, function(x, layer)
    local path = root .. ".layers." .. layer
    local normed = g:rmsnorm(path .. ".input_layernorm", x, eps)
    local attended = decoder.attention(g, sizes, path .. ".self_attn", normed, {
      head_size = sizes.head_size, window = (variant.windows or {})[layer],
      angles = not (variant.unrotated or {})[layer] and angles, query_angles = query_angles,
      dropout = dropout, bias = variant.bias, output_bias = variant.output_bias, fused = variant.fused,
      head_norm = variant.head_norms and head_norm or nil,
      sinks = variant.sinks and path .. ".self_attn.sinks" or nil,
    })
    x = g:add(x, g:dropout(path .. ".resid_attn_dropout", attended, variant.residual_dropout))
    normed = g:rmsnorm(path .. ".post_attention_layernorm", x, eps)
    local mixed = variant.mlp and variant.mlp(path, normed, layer)
      or decoder.gated_mlp(g, sizes, path .. ".mlp", normed, mlp)
    return g:add(x, g:dropout(path .. ".resid_mlp_dropout", mixed, variant.residual_dropout))
  end)
  local tied = variant.tied or variant.tied == nil and config:flag("tie_word_embeddings", false)
  return g:rmsnorm(root .. ".norm", hidden, eps), head_weight(g, embeddings, tied)
end

return decoder
