-- What llama.cpp calls each family and its modules, and what it takes for granted about them. Sizes, windows,
-- scales and RoPE are not listed here: traits.lua reads them off the family's own code.
local problem = require "host.problem"
local with = require "host.with"

local architectures = {}

---From `start` on, each run is `groups` of `members` of `unit` rows. llama.cpp takes one member of each
---group, then the next of each, and so on.
---@alias Dealing { start?: integer, groups: integer, members: integer, unit: integer }
---@alias Dealings table<string, Dealing> by a tensor's kind

---Names that share a module's rows: a run each, or every other row.
---@alias Division { [integer]: string, alternate?: boolean }

---@class Architecture
---@field name string llama.cpp's
---@field base_name? string that of others' files of the model, which an adapter must have, if it differs
---@field modules? table<string, string|Division> names that differ from MODULES
---@field activation? string the only one that it runs, if not silu
---@field dealings? fun(traits: Traits): Dealings, Dealings of rows and of columns, where its order differs
---@field biases? boolean it takes them on o_proj and the MLP, and not only on q, k and v
---@field caps? boolean it always caps scores and logits
---@field head? "tied"|"separate" if it takes only one kind
---@field rope_factors? boolean|"always" it takes, or needs, a divisor for each frequency
---@field yarn_scale? number what its YaRN multiplies q and k by, if not 1 + ln(factor) / 10
---@field untruncated_yarn? boolean its released models have it, so llama.cpp's rounded ramp must do
---@field unrotated_period? integer the last of every so many layers has no RoPE
---@field window_period? integer it has windows: by default, in all but the last of every so many layers
---@field lists_windows? boolean it has windows, which `metadata` describes
---@field tokenizer? string its own model for SentencePiece's vocabularies, which goes by merges
---@field ollama_templates? boolean Ollama has a template of its own for it, which no Modelfile replaces
---@field one_theta? boolean layers with a window and without share it
---@field scale? fun(traits: Traits): number of attention's scores, if not 1 / sqrt(head_size)
---@field metadata? fun(traits: Traits, config: Config, refuse: fun(what: string)): GgufMetadata more keys

-- Outside the layers by a module's last name, and inside by its path there.
architectures.MODULES = {
  embed_tokens = "token_embd", norm = "output_norm", lm_head = "output",
  input_layernorm = "attn_norm", post_attention_layernorm = "ffn_norm",
  ["self_attn.q_proj"] = "attn_q", ["self_attn.k_proj"] = "attn_k", ["self_attn.v_proj"] = "attn_v",
  ["self_attn.q_norm"] = "attn_q_norm", ["self_attn.k_norm"] = "attn_k_norm",
  ["self_attn.qkv_proj"] = "attn_qkv", ["self_attn.o_proj"] = "attn_output",
  ["mlp.gate_proj"] = "ffn_gate", ["mlp.up_proj"] = "ffn_up", ["mlp.gate_up_proj"] = "ffn_up",
  ["mlp.down_proj"] = "ffn_down",
  ["mlp.gate"] = "ffn_gate_inp", ["mlp.experts.down_proj"] = "ffn_down_exps",
  ["mlp.experts.gate_up_proj"] = { "ffn_gate_exps", "ffn_up_exps" },
}
local POST_NORMS = {
  post_attention_layernorm = "post_attention_norm", pre_feedforward_layernorm = "ffn_norm",
  post_feedforward_layernorm = "post_ffw_norm",
}

---llama.cpp knows Gemma's 27B models by their depth, and gives them another scale.
---@param layers integer
---@return fun(traits: Traits): number
local function gemma_scale(layers)
  return function(traits)
    return (#traits.layers == layers and traits.width // traits.heads or traits.head_size) ^ -0.5
  end
end

---llama.cpp's Llama rotates neighbouring elements of a head, where transformers pairs its two halves.
---@param traits Traits
---@return Dealings, Dealings
local function interleaved(traits)
  local halves = { groups = 2, members = traits.head_size // 2, unit = 1 }
  return { attn_q = halves, attn_k = halves }, {}
end

local LLAMA = { name = "llama", dealings = interleaved, biases = true, rope_factors = true }
local GRANITE = with(LLAMA, {
  name = "granite",
  modules = {
    ["shared_mlp.input_linear"] = { "ffn_gate", "ffn_up" }, ["shared_mlp.output_linear"] = "ffn_down",
    ["block_sparse_moe.router"] = "ffn_gate_inp", ["block_sparse_moe.experts.down_proj"] = "ffn_down_exps",
    ["block_sparse_moe.experts.gate_up_proj"] = { "ffn_gate_exps", "ffn_up_exps" },
  },
  scale = function(traits) return traits.layers[1].scale end,
  metadata = function(traits, config)
    return {
      ["attention.scale"] = traits.layers[1].scale + 0.0,
      ["rope.scaling.finetuned"] = traits.layers[1].rope ~= nil, -- whether it rotates at all
      embedding_scale = config:positive("embedding_multiplier", 1) + 0.0,
      residual_scale = config:positive("residual_multiplier", 1) + 0.0,
      logit_scale = config:positive("logits_scaling", 1) + 0.0,
    }
  end,
})
local LFM2 = {
  name = "lfm2",
  modules = {
    embedding_norm = "token_embd_norm", operator_norm = "attn_norm", ffn_norm = "ffn_norm",
    ["self_attn.q_layernorm"] = "attn_q_norm", ["self_attn.k_layernorm"] = "attn_k_norm",
    ["self_attn.out_proj"] = "attn_output", ["conv.conv"] = "shortconv.conv",
    ["conv.in_proj"] = "shortconv.in_proj", ["conv.out_proj"] = "shortconv.out_proj",
    ["feed_forward.w1"] = "ffn_gate", ["feed_forward.w3"] = "ffn_up", ["feed_forward.w2"] = "ffn_down",
  },
  metadata = function(traits)
    local key_heads = {}
    for number, layer in ipairs(traits.layers) do
      key_heads[number] = layer.recurs and 0 or traits.key_heads
    end
    return { ["attention.head_count_kv"] = key_heads, ["shortconv.l_cache"] = traits.taps or 1 }
  end,
}
local QWEN3_5 = {
  name = "qwen35",
  modules = {
    post_attention_layernorm = "post_attention_norm",
    ["linear_attn.in_proj_qkv"] = "attn_qkv", ["linear_attn.in_proj_z"] = "attn_gate",
    ["linear_attn.in_proj_a"] = "ssm_alpha", ["linear_attn.in_proj_b"] = "ssm_beta",
    ["linear_attn.A_log"] = "ssm_a", ["linear_attn.dt_bias"] = "ssm_dt.bias",
    ["linear_attn.conv1d"] = "ssm_conv1d", ["linear_attn.norm"] = "ssm_norm",
    ["linear_attn.out_proj"] = "ssm_out",
    ["mlp.shared_expert.gate_proj"] = "ffn_gate_shexp", ["mlp.shared_expert.up_proj"] = "ffn_up_shexp",
    ["mlp.shared_expert.down_proj"] = "ffn_down_shexp", ["mlp.shared_expert_gate"] = "ffn_gate_inp_shexp",
  },
  dealings = function(traits) -- value heads that share a key head lie apart
    local delta = traits.delta or { key_heads = 1, heads = 1, key_size = 1, value_size = 1 }
    local heads = { groups = delta.key_heads, members = delta.heads // delta.key_heads, unit = 1 }
    local values = with(heads, { unit = delta.value_size })
    local qkv = with(values, { start = 2 * delta.key_heads * delta.key_size })
    return {
      attn_qkv = qkv, ssm_conv1d = qkv, attn_gate = values,
      ssm_alpha = heads, ssm_beta = heads, ssm_a = heads, ["ssm_dt.bias"] = heads,
    }, { ssm_out = values }
  end,
  metadata = function(traits, _, refuse)
    local delta = traits.delta or refuse "a model without linear attention"
    local period = traits:period "recurs" or refuse "layer_types that do not repeat"
    if delta.key_size ~= delta.value_size then
      refuse "linear heads whose keys and values differ in size"
    end
    local waves = #traits.layers[period].rope.frequencies -- on text, its three kinds of position coincide
    return {
      full_attention_interval = period, ["ssm.conv_kernel"] = traits.taps,
      ["ssm.group_count"] = delta.key_heads, ["ssm.time_step_rank"] = delta.heads,
      ["ssm.state_size"] = delta.key_size, ["ssm.inner_size"] = delta.heads * delta.value_size,
      ["rope.dimension_sections"] = { (waves + 2) // 3, (waves + 1) // 3, waves // 3, 0 },
      expert_shared_feed_forward_length = traits.mixture and traits.inner,
      ["ssm.v_head_reordered"] = true, ["rope.mrope_interleaved"] = true, -- for Ollama
    }
  end,
}
local QWEN3_5_MOE = with(QWEN3_5, { name = "qwen35moe" })
local GPT_OSS = {
  name = "gpt-oss", biases = true, head = "separate", window_period = 2, untruncated_yarn = true,
  modules = {
    post_attention_layernorm = "post_attention_norm", ["self_attn.sinks"] = "attn_sinks.weight",
    ["mlp.router"] = "ffn_gate_inp", ["mlp.experts.down_proj_bias"] = "ffn_down_exps.bias",
    ["mlp.experts.gate_up_proj"] = { "ffn_gate_exps", "ffn_up_exps", alternate = true },
    ["mlp.experts.gate_up_proj_bias"] = { "ffn_gate_exps.bias", "ffn_up_exps.bias", alternate = true },
  },
  metadata = function(traits, config, refuse)
    local clamp = assert(traits.mixture.clamp)
    if clamp.limit ~= 7 or clamp.sharpness ~= 1.702 then
      refuse "another swiglu_limit or swiglu_alpha"
    end
    return config:flag("attention_bias", true) and {} or refuse "attention without biases"
  end,
}
local OLMO = { name = "olmo2", modules = POST_NORMS, head = "separate" }
local GEMMA = { modules = POST_NORMS, activation = "gelu_tanh" }
local GEMMA3 = with(GEMMA, { name = "gemma3", window_period = 6, scale = gemma_scale(62) })
local GEMMA4 = with(GEMMA, {
  name = "gemma4", rope_factors = "always", lists_windows = true, tokenizer = "gemma4",
  ollama_templates = true,
  modules = with(POST_NORMS, {
    embed_tokens_per_layer = "per_layer_token_embd", per_layer_model_projection = "per_layer_model_proj",
    per_layer_projection_norm = "per_layer_proj_norm", per_layer_input_gate = "inp_gate",
    per_layer_projection = "proj", post_per_layer_input_norm = "post_norm",
    layer_scalar = "layer_output_scale.weight",
    ["router.norm"] = "ffn_gate_inp.scale", ["router.proj"] = "ffn_gate_inp",
    ["router.per_expert_scale"] = "ffn_down_exps.scale", pre_feedforward_layernorm_2 = "pre_ffw_norm_2",
    ["experts.gate_up_proj"] = "ffn_gate_up_exps", ["experts.down_proj"] = "ffn_down_exps",
    post_feedforward_layernorm_1 = "post_ffw_norm_1", post_feedforward_layernorm_2 = "post_ffw_norm_2",
  }),
  scale = function() return 1 end,
  metadata = function(traits, _, refuse)
    local layers, slides, key_heads, inner = traits.layers, {}, {}, {}
    local own, windowed, input = 0, nil, 0
    for _, parameter in ipairs(traits.parameters) do
      input = parameter.module:find "per_layer_projection_norm$" and parameter.columns or input
    end
    for number, layer in ipairs(layers) do
      slides[number], key_heads[number], inner[number] = layer.window ~= nil, layer.key_heads, layer.inner
      own, windowed = layer.shares_keys and own or number, windowed or layer.window and layer
    end
    if not windowed or own < #layers and (slides[own] or not slides[own - 1]) then
      return refuse "these layer_types"
    end
    return {
      ["attention.sliding_window"] = windowed.window, ["attention.sliding_window_pattern"] = slides,
      ["attention.head_count_kv"] = key_heads, ["attention.shared_kv_layers"] = #layers - own,
      ["attention.key_length_swa"] = windowed.head_size, ["attention.value_length_swa"] = windowed.head_size,
      ["rope.dimension_count_swa"] = windowed.head_size, ["rope.freq_base_swa"] = windowed.rope.theta + 0.0,
      feed_forward_length = inner, embedding_length_per_layer_input = input,
    }
  end,
})

---@type table<string, Architecture> by config.json's model_type, or its language model's
local BY_MODEL_TYPE = {
  gemma2 = with(GEMMA, {
    name = "gemma2", head = "tied", caps = true, window_period = 2, scale = gemma_scale(46),
  }),
  gemma3 = GEMMA3,
  gemma3_text = GEMMA3,
  gemma4 = GEMMA4,
  gemma4_text = GEMMA4,
  gemma4_unified = GEMMA4,
  gemma4_unified_text = GEMMA4,
  gpt2 = {
    name = "gpt2", activation = "gelu_tanh", biases = true,
    modules = {
      wte = "token_embd", wpe = "position_embd", ln_f = "output_norm", ln_1 = "attn_norm", ln_2 = "ffn_norm",
      ["attn.c_attn"] = "attn_qkv", ["attn.c_proj"] = "attn_output",
      ["mlp.c_fc"] = "ffn_up", ["mlp.c_proj"] = "ffn_down",
    },
  },
  gpt_oss = GPT_OSS,
  granite = GRANITE,
  granitemoe = with(GRANITE, { name = "granitemoe" }),
  granitemoehybrid = GRANITE,
  lfm2 = LFM2,
  llama = LLAMA,
  ministral3 = {
    name = "mistral3", dealings = interleaved, yarn_scale = 1,
    metadata = function(traits) -- llama.cpp's keys, and then Ollama's for the same
      local growth = assert(traits.layers[1].rope.growth)
      return {
        ["rope.scaling.original_context_length"] = growth.period,
        ["attention.temperature_scale"] = growth.rate + 0.0, ["rope.scaling.yarn_log_multiplier"] = 1.0,
        ["rope.scaling_beta"] = growth.rate + 0.0,
        ["rope.scaling.mscale"] = 1.0, ["rope.scaling.mscale_all_dim"] = 1.0,
      }
    end,
  },
  mistral = LLAMA,
  mistral3 = LLAMA,
  mixtral = LLAMA,
  olmo2 = OLMO,
  olmo3 = with(OLMO, { window_period = 4, one_theta = true }),
  phi = {
    name = "phi2", activation = "gelu_tanh", biases = true, head = "separate",
    modules = {
      final_layernorm = "output_norm", ["self_attn.dense"] = "attn_output",
      ["mlp.fc1"] = "ffn_up", ["mlp.fc2"] = "ffn_down",
    },
  },
  phi3 = { name = "phi3", rope_factors = true },
  qwen2 = { name = "qwen2" },
  qwen2_5_vl = { name = "qwen2", base_name = "qwen2vl" },
  qwen3 = { name = "qwen3" },
  qwen3_5 = QWEN3_5,
  qwen3_5_moe = QWEN3_5_MOE,
  qwen3_5_moe_text = QWEN3_5_MOE,
  qwen3_5_text = QWEN3_5,
  qwen3_moe = { name = "qwen3moe" },
  qwen3_vl = { name = "qwen3", base_name = "qwen3vl" },
  smollm3 = { name = "smollm3", dealings = interleaved, unrotated_period = 4 },
}

---@param job Job
---@param format string what is refused
---@param ... any
---@return any never
function architectures.refuse(job, format, ...)
  return problem.raise(job.recipe.where "model", format .. "; export a merged model's folder instead", ...)
end

---@param job Job
---@return Architecture
function architectures.of(job)
  local own, config = job.recipe.settings.model.architecture, job.model.config
  local model_type, inner = config:get "model_type", config:section("text_config"):get "model_type"
  return not own and (BY_MODEL_TYPE[inner or ""] or BY_MODEL_TYPE[model_type])
    or architectures.refuse(job, "qlc has no GGUF description of the architecture %s", own or model_type)
end

return architectures
