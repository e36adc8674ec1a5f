-- Qwen3.5 and 3.6: Gated DeltaNet in most layers and gated attention in the rest, with norms by 1 + weight.
-- Their mixtures add routed experts to the MLP, which then has a gate for each token.
local decoder = require "models.decoder"
local mixture = require "models.mixture"
local recurrent = require "models.recurrent"
local rope = require "models.rope"

---@param g Builder
---@param config Config
---@return Value hidden
---@return Value head
return function(g, config)
  local text, root, kind = config, "model", config:get "model_type"
  if not kind:find "_text$" then
    text, root = decoder.language_model(g, config)
  else
    g:stored_as("model.language_model.", "model.")
  end
  local routed = kind:find "_moe" and mixture.qwen(text, 256)
  local sizes = decoder.sizes(text, { num_key_value_heads = routed and 2 or 4, head_dim = 256 },
    routed and text:size("shared_expert_intermediate_size", 512))
  if routed then -- the released checkpoints in FP8 have each expert by itself
    routed.normalize, routed.prefers_layout = true, config:get "quantization_config" ~= nil
  end
  local eps, bias = text:number("rms_norm_eps", 1e-6), text:flag("attention_bias", false)
  local period = text:unrecorded():size("full_attention_interval", 4)
  local recurs = decoder.layers_of_type(text, sizes, "linear_attention", function(layer)
    return (layer + 1) % period ~= 0
  end)
  local function norm(module, x, head_size)
    return g:rmsnorm(module, x, eps, { plus_one = true, head_size = head_size })
  end

  local embeddings = g:weight(root .. ".embed_tokens", sizes.vocabulary, sizes.width)
  local embedded, delta_net = g:embed(embeddings), recurrent.delta_net_sizes(text)
  local attention = {
    head_size = sizes.head_size, gated = true, bias = bias, output_bias = bias,
    angles = g:rope_table(root .. ".rotary_emb", rope.read(text, sizes.head_size, { fraction = 0.25 })),
    dropout = text:rate("attention_dropout", 0),
    head_norm = function(module, x)
      return norm(module, x, sizes.head_size)
    end,
  }
  local hidden = g:layers(sizes.layers, embedded, function(x, layer)
    local path = root .. ".layers." .. layer
    local normed = norm(path .. ".input_layernorm", x)
    x = g:add(x, recurs[layer] and recurrent.delta_net(g, delta_net, path .. ".linear_attn", normed, eps)
      or decoder.attention(g, sizes, path .. ".self_attn", normed, attention))
    normed = norm(path .. ".post_attention_layernorm", x)
    if not routed then
      return g:add(x, decoder.gated_mlp(g, sizes, path .. ".mlp", normed, { activation = "silu" }))
    end
    local module = path .. ".mlp.shared_expert"
    local shared = decoder.gated_mlp(g, sizes, module, normed, { activation = routed.activation })
    x = g:add(x, g:gate_rows(module, shared, g:linear(module .. "_gate", normed, 1)))
    return g:add(x, mixture.block(g, path, normed, routed))
  end)
  return norm(root .. ".norm", hidden), decoder.head(g, config, embeddings, false)
end
