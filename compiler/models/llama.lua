-- Llama 2 and 3, and the models that share their shape: SmolLM, TinyLlama.
local rope = require "models.rope"

---@param g Builder
---@param config Config
---@return Value hidden
---@return Value head
return function(g, config)
  config:require_default {
    hidden_act = "silu", attention_bias = false, mlp_bias = false, attention_dropout = 0,
  }
  local width, vocabulary = config:size "hidden_size", config:size "vocab_size"
  local heads = config:size "num_attention_heads"
  local key_heads = config:size("num_key_value_heads", heads)
  local head_size = config:size("head_dim", width // heads)
  local inner, eps = config:size "intermediate_size", config:number("rms_norm_eps", 1e-6)
  if heads % key_heads ~= 0 then
    config:refuse("num_key_value_heads", "a divisor of num_attention_heads")
  elseif head_size % 8 ~= 0 or head_size > 256 then
    config:refuse("head_dim", ("heads of 8, 16 and so on to 256 elements, not %d"):format(head_size))
  end

  local embeddings = g:weight("model.embed_tokens", vocabulary, width)
  local embedded = g:embed(embeddings)
  g:within "model.rotary_emb"
  local angles = g:rope_table(rope.frequencies(config, head_size))

  local function attention(path, x)
    local q = g:linear(path .. ".q_proj", x, heads * head_size)
    local k = g:linear(path .. ".k_proj", x, key_heads * head_size)
    local v = g:linear(path .. ".v_proj", x, key_heads * head_size)
    g:within(path)
    q, k = g:rope(q, angles, head_size), g:rope(k, angles, head_size)
    return g:linear(path .. ".o_proj", g:attention(q, k, v, { head_size = head_size }), width)
  end

  local function mlp(path, x)
    local gate, up = g:linear(path .. ".gate_proj", x, inner), g:linear(path .. ".up_proj", x, inner)
    g:within(path)
    return g:linear(path .. ".down_proj", g:mul(g:activation("silu", gate), up), width)
  end

  local hidden = g:layers(config:layer_count "num_hidden_layers", embedded, function(x, layer)
    local path = "model.layers." .. layer
    x = g:add(x, attention(path .. ".self_attn", g:rmsnorm(path .. ".input_layernorm", x, eps)))
    return g:add(x, mlp(path .. ".mlp", g:rmsnorm(path .. ".post_attention_layernorm", x, eps)))
  end)

  hidden = g:rmsnorm("model.norm", hidden, eps)
  local tied = config:flag("tie_word_embeddings", false)
  return hidden, tied and embeddings or g:weight("lm_head", vocabulary, width)
end
