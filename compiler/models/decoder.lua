-- The parts that most families share, under the names that Llama gave them.
local configs = require "models.config"
local rope = require "models.rope"

local decoder = {}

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
---@return Sizes
function decoder.sizes(config, defaults)
  local function size(key, fallback)
    local default = (defaults or {})[key]
    return config:size(key, not config:has(key) and default or fallback)
  end
  local width, heads = size "hidden_size", size "num_attention_heads"
  local sizes = {
    vocabulary = size "vocab_size", width = width, inner = size "intermediate_size",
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

---Each layer's window, as `layer_types` has them. Without that key, the layers from `first` on have one,
---but for the last of every `period`.
---@param config Config
---@param sizes Sizes
---@param window? integer
---@param first number
---@param period? integer
---@return table<integer, integer?> by layer, from 0
function decoder.windows(config, sizes, window, first, period)
  local types, windows, pattern = config:get "layer_types", {}, {}
  for layer = 0, sizes.layers - 1 do
    local slides = layer >= first and not (period and (layer + 1) % period == 0)
    if types then
      local kind = type(types) == "table" and #types == sizes.layers and types[layer + 1]
      slides = window ~= nil and kind == "sliding_attention"
      if not slides and kind ~= "full_attention" then
        config:refuse("layer_types", 'for each layer "full_attention" or, with a window, "sliding_attention"')
      end
    end
    windows[layer] = slides and window or nil
    pattern[layer + 1] = windows[layer] and "s" or "f"
  end
  config:record("layer_types", table.concat(pattern), ("f"):rep(sizes.layers))
  return windows
end

---Qwen's windows: none unless they are switched on, and then from max_window_layers on.
---@param config Config
---@param sizes Sizes
---@return table<integer, integer?>
function decoder.later_windows(config, sizes)
  local slides = config:flag("use_sliding_window", false)
  local window = slides and config:optional_size("sliding_window", 4096) or nil
  return decoder.windows(config, sizes, window, config:unrecorded():number("max_window_layers", 28))
end

---@class SelfAttention: AttentionOptions
---@field angles Value
---@field bias? boolean of q, k and v
---@field output_bias? boolean
---@field output? string the last projection's name, if not o_proj
---@field fused? boolean q, k and v are the columns of qkv_proj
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
  local q, k, v
  if options.fused then
    q, k, v = g:split(project(".qkv_proj", queries + 2 * keys), queries, keys, keys)
  else
    q, k, v = project(".q_proj", queries), project(".k_proj", keys), project(".v_proj", keys)
  end
  if options.head_norm then
    q, k = options.head_norm(path .. ".q_norm", q), options.head_norm(path .. ".k_norm", k)
  end
  g:within(path)
  q, k = g:rope(q, options.angles, options.head_size), g:rope(k, options.angles, options.head_size)
  local output = path .. "." .. (options.output or "o_proj")
  local attended = g:attention(q, k, v, {
    head_size = options.head_size, scale = options.scale, window = options.window, cap = options.cap,
    dropout = options.dropout,
  })
  return g:linear(output, attended, sizes.width, { bias = options.output_bias })
end

---@param g Builder
---@param sizes Sizes
---@param path string
---@param x Value
---@param options { activation: string, bias?: boolean, fused?: boolean }
---@return Value
function decoder.gated_mlp(g, sizes, path, x, options)
  local function project(name, input, outputs)
    return g:linear(path .. name, input, outputs, { bias = options.bias })
  end
  local gate, up
  if options.fused then
    gate, up = g:split(project(".gate_up_proj", x, 2 * sizes.inner), sizes.inner, sizes.inner)
  else
    gate, up = project(".gate_proj", x, sizes.inner), project(".up_proj", x, sizes.inner)
  end
  g:within(path)
  return project(".down_proj", g:mul(g:activation(options.activation, gate), up), sizes.width)
end

---@param g Builder
---@param config Config
---@param embeddings Value
---@param tied_by_default boolean
---@return Value weight
function decoder.head(g, config, embeddings, tied_by_default)
  local tied = config:flag("tie_word_embeddings", tied_by_default)
  return tied and embeddings or g:weight("lm_head", embeddings.rows, embeddings.columns)
end

---@class LlamaVariant
---@field eps? number the default
---@field bias? boolean of q, k and v
---@field output_bias? boolean
---@field mlp_bias? boolean
---@field fused? boolean
---@field head_norms? boolean
---@field rope? RopeOptions
---@field windows? table<integer, integer?>
---@field residual_dropout? number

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
  local embeddings = g:weight("model.embed_tokens", sizes.vocabulary, sizes.width)
  local embedded = g:embed(embeddings)
  local angles = g:rope_table("model.rotary_emb", rope.read(config, sizes.head_size, variant.rope))

  local function head_norm(module, x)
    return g:rmsnorm(module, x, eps, { head_size = sizes.head_size })
  end
  local hidden = g:layers(sizes.layers, embedded, function(x, layer)
    local path = "model.layers." .. layer
    local normed = g:rmsnorm(path .. ".input_layernorm", x, eps)
    local attended = decoder.attention(g, sizes, path .. ".self_attn", normed, {
      head_size = sizes.head_size, angles = angles, window = (variant.windows or {})[layer],
      dropout = dropout, bias = variant.bias, output_bias = variant.output_bias, fused = variant.fused,
      head_norm = variant.head_norms and head_norm or nil,
    })
    x = g:add(x, g:dropout(path .. ".resid_attn_dropout", attended, variant.residual_dropout))
    normed = g:rmsnorm(path .. ".post_attention_layernorm", x, eps)
    local mixed = decoder.gated_mlp(g, sizes, path .. ".mlp", normed, mlp)
    return g:add(x, g:dropout(path .. ".resid_mlp_dropout", mixed, variant.residual_dropout))
  end)
  return g:rmsnorm("model.norm", hidden, eps), decoder.head(g, config, embeddings, false)
end

return decoder
