-- Qwen3-MoE: Qwen3 with routed experts for an MLP, in all layers but those that the config leaves dense.
local decoder = require "models.decoder"
local mixture = require "models.mixture"

---@param g Builder
---@param config Config
---@return Value hidden
---@return Value head
return function(g, config)
  local sizes = decoder.sizes(config, { num_key_value_heads = 4, intermediate_size = 6144 })
  local bias, routed = config:flag("attention_bias", false), mixture.qwen(config, 128)
  routed.normalize, routed.prefers_layout = config:flag("norm_topk_prob", false), true
  local listed, dense = config:list("mlp_only_layers", "integer") or {}, {}
  for _, layer in ipairs(listed) do
    dense[layer] = true
  end
  config:record("mlp_only_layers", listed[1] and listed)
  local period = config:size("decoder_sparse_step", 1)
  local slides = config:flag("use_sliding_window", false)
  local window = slides and config:optional_size("sliding_window", 4096) or nil
  config:require_default(window and { layer_types = false } or {}) -- transformers slides in every layer
  return decoder.llama(g, config, sizes, {
    head_norms = true, bias = bias, output_bias = bias, windows = decoder.windows(config, sizes, window, 0),
    mlp = function(path, x, layer)
      local is_sparse = (layer + 1) % period == 0 and not dense[layer]
      return is_sparse and mixture.block(g, path, x, routed) or nil
    end,
  })
end
