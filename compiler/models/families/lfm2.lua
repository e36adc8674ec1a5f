-- LFM2 and 2.5: a gated short convolution in most layers, and attention with norms on its heads in the rest.
local decoder = require "models.decoder"
local recurrent = require "models.recurrent"
local rope = require "models.rope"

local MLP = { activation = "silu", names = { gate_proj = "w1", up_proj = "w3", down_proj = "w2" } }

---@param config Config
---@return integer
local function inner_size(config)
  local size = config:size(config:get "block_ff_dim" and "block_ff_dim" or "intermediate_size", 12288)
  if not config:flag("block_auto_adjust_ff_dim", true) then
    return size
  end
  local factor = config:optional_positive("block_ffn_dim_multiplier", 1)
  local unit = config:size("block_multiple_of", 256)
  return factor and (math.floor(2 * size // 3 * factor) + unit - 1) // unit * unit or 2 * size // 3
end

---@param g Builder
---@param config Config
---@return Value hidden
---@return Value head
return function(g, config)
  config:require_default { conv_bias = false }
  local sizes = decoder.sizes(config, { num_key_value_heads = 8 }, inner_size(config:unrecorded()))
  local eps, taps = config:number("norm_eps", 1e-5), recurrent.taps(config, "conv_L_cache", 3)
  local indices, listed = config:list("full_attn_idxs", "integer"), {}
  for _, layer in ipairs(indices or {}) do
    listed[layer] = true
  end
  local convolves = decoder.layers_of_type(config, sizes, "conv", function(layer)
    return indices and not listed[layer]
  end)

  local embeddings = g:weight("model.embed_tokens", sizes.vocabulary, sizes.width)
  local embedded = g:embed(embeddings)
  local attention = {
    head_size = sizes.head_size, output = "out_proj",
    angles = g:rope_table("model.rotary_emb", rope.read(config, sizes.head_size, { theta = 1e6 })),
    head_norm = function(module, x)
      return g:rmsnorm((module:gsub("_norm$", "_layernorm")), x, eps, { head_size = sizes.head_size })
    end,
  }
  local hidden = g:layers(sizes.layers, embedded, function(x, layer)
    local path = "model.layers." .. layer
    local normed = g:rmsnorm(path .. ".operator_norm", x, eps)
    x = g:add(x, convolves[layer] and recurrent.short_convolution(g, path .. ".conv", normed, taps)
      or decoder.attention(g, sizes, path .. ".self_attn", normed, attention))
    normed = g:rmsnorm(path .. ".ffn_norm", x, eps)
    return g:add(x, decoder.gated_mlp(g, sizes, path .. ".feed_forward", normed, MLP))
  end)
  local key = config:has "tie_embedding" and "tie_embedding" or "tie_word_embeddings"
  local head = config:record("tie_word_embeddings", config:unrecorded():flag(key, true), true) and embeddings
    or g:weight("lm_head", sizes.vocabulary, sizes.width)
  return g:rmsnorm("model.embedding_norm", hidden, eps), head
end
