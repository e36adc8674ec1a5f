-- A model's traits under llama.cpp's keys. What llama.cpp would run differently is refused.
local architectures = require "export.gguf.architectures"
local rope = require "models.rope"
local system = require "native.system"

local DEFAULT_CONTEXT, TOLERANCE = 2048, 1e-9
local STILL = 1e30 -- the divisor for a pair that does not rotate

---@class Description
---@field architecture Architecture
---@field traits Traits
---@field keys GgufMetadata without the architecture's name before them
---@field factors table<string, number[]> RoPE's divisors, by their tensor's name
---@field query_scales table<integer, number> by layer, from 0: what makes llama.cpp's scores ours
---@field refuse fun(what: string)

---@param given Rope
---@param frequencies number[] its own, short or long
---@return number[] factors by which the plain frequencies are divided
---@return boolean is_uniform
local function divisors(given, frequencies)
  local factors, is_uniform = {}, true
  for index, plain in ipairs(rope.plain(given.theta, 2 * #frequencies).frequencies) do
    factors[index] = math.min(plain / frequencies[index], STILL)
    is_uniform = is_uniform and math.abs(factors[index] / factors[1] - 1) < TOLERANCE
  end
  return factors, is_uniform
end

---@param architecture Architecture
---@param traits Traits
---@param given? Rope
---@return Yarn? yarn if llama.cpp's own will do
local function yarn_of(architecture, traits, given)
  local yarn = given and 2 * #given.frequencies == traits.head_size and given.yarn
  return yarn and (yarn.truncates or architecture.untruncated_yarn) and yarn or nil
end

---llama.cpp fixes the scale of attention's scores, and that of YaRN, which multiplies both q and k.
---@param architecture Architecture
---@param traits Traits
---@return table<integer, number>
local function query_scales(architecture, traits)
  local theirs, scales = architecture.scale and architecture.scale(traits) or traits.head_size ^ -0.5, {}
  for number, layer in ipairs(traits.layers) do
    local yarn = yarn_of(architecture, traits, layer.rope)
    local rest = yarn and layer.rope.scale / (architecture.yarn_scale or (1 + math.log(yarn.factor) / 10))
      or 1
    scales[number - 1] = layer.scale and layer.scale / theirs * rest ^ 2
  end
  return scales
end

---@param description Description
---@param given Rope
local function add_rope(description, given)
  local keys, factors, is_uniform = description.keys, divisors(given, given.frequencies)
  keys["rope.dimension_count"], keys["rope.freq_base"] = 2 * #factors, given.theta + 0.0
  local yarn = yarn_of(description.architecture, description.traits, given)
  keys["rope.scaling.attn_factor"] = not yarn and given.scale and given.scale + 0.0 or nil
  if yarn then
    keys["rope.scaling.type"], keys["rope.scaling.factor"] = "yarn", yarn.factor + 0.0
    keys["rope.scaling.original_context_length"] = yarn.original
    if not yarn.truncates then
      keys["rope.scaling.yarn_truncate"] = false
      system.notify "llama.cpp rounds the ends of YaRN's ramp, as in its own files of this model"
    end
  elseif is_uniform and not given.long_frequencies and description.architecture.rope_factors ~= "always" then
    if factors[1] ~= 1 then
      keys["rope.scaling.type"], keys["rope.scaling.factor"] = "linear", factors[1]
    end
  elseif not description.architecture.rope_factors then
    description.refuse "this scaling of RoPE"
  elseif given.long_frequencies then
    keys["rope.scaling.type"], keys["rope.scaling.original_context_length"] = "longrope", given.long_above
    description.factors.rope_factors_short = factors
    description.factors.rope_factors_long = divisors(given, given.long_frequencies)
  else
    description.factors.rope_freqs = factors
  end
end

---@param description Description
---@param windowed? LayerTraits
local function add_windows(description, windowed)
  local keys, usual = description.keys, description.architecture.window_period
  local period = description.traits:period("window", usual)
    or description.refuse "layer_types that do not repeat"
  keys["attention.sliding_window_pattern"] = period ~= usual and period or nil
  keys["attention.sliding_window"] = windowed and windowed.window
  keys["rope.freq_base_swa"] = windowed and windowed.rope.theta + 0.0
  keys["rope.local.freq_base"] = keys["rope.freq_base_swa"] -- Ollama's name
  if description.architecture.one_theta and keys["rope.freq_base_swa"] ~= keys["rope.freq_base"] then
    description.refuse "another rope_theta in the layers with a window"
  end
end

---@param description Description
---@param mixture MixtureTraits
local function add_mixture(description, mixture)
  local keys = description.keys
  keys.expert_count, keys.expert_used_count = mixture.experts, mixture.chosen
  keys.expert_feed_forward_length = mixture.inner
  if not mixture.normalize then
    description.refuse "norm_topk_prob = false"
  end
  for _, layer in ipairs(description.traits.layers) do
    if not layer.routes then
      description.refuse "layers without experts"
    end
  end
end

---@param layers LayerTraits[]
---@return LayerTraits? windowed the first with a window
---@return Rope? rope of the layers without one, if there are any
local function survey(layers)
  local windowed, full, any
  for _, layer in ipairs(layers) do
    windowed, any = windowed or layer.window and layer, any or layer.rope
    full = full or not layer.window and layer.rope
  end
  return windowed, full or any
end

---@param job Job
---@param architecture Architecture
---@param traits Traits
---@param context? integer
---@return Description
return function(job, architecture, traits, context)
  local function refuse(what)
    architectures.refuse(job, "llama.cpp's %s does not take %s", architecture.name, what)
  end
  if not traits.head_size then
    refuse "a model without attention"
  end
  ---@type table<string, any>
  local keys = {
    block_count = #traits.layers, context_length = context or DEFAULT_CONTEXT, vocab_size = job.tables.size,
    embedding_length = traits.width, feed_forward_length = traits.inner or traits.mixture.inner,
    ["attention.head_count"] = traits.heads, ["attention.head_count_kv"] = traits.key_heads,
    ["attention.key_length"] = traits.head_size, ["attention.value_length"] = traits.head_size,
    [("attention.layer_norm%s_epsilon"):format(traits.centered and "" or "_rms")] = traits.eps + 0.0,
    attn_logit_softcapping = traits.layers[1].cap and traits.layers[1].cap + 0.0,
    final_logit_softcapping = traits.cap and traits.cap + 0.0,
  }
  local description = {
    architecture = architecture, traits = traits, keys = keys, factors = {}, refuse = refuse,
    query_scales = query_scales(architecture, traits),
  }
  if traits.activation ~= (architecture.activation or "silu") then
    refuse("the activation " .. traits.activation)
  elseif architecture.caps and not (traits.cap and traits.layers[1].cap) then
    refuse "scores or logits without a soft cap"
  end
  if traits.mixture then
    add_mixture(description, traits.mixture)
  end
  local windowed, usual_rope = survey(traits.layers)
  if usual_rope then
    add_rope(description, usual_rope)
  end
  local period = architecture.unrotated_period
  if period and traits:period("rope", period) ~= period then
    refuse "these no_rope_layers"
  end
  if architecture.window_period and (windowed or architecture.caps) then
    add_windows(description, windowed)
  elseif windowed and not architecture.lists_windows and windowed.window < keys.context_length then
    keys.context_length = windowed.window
    local format = "llama.cpp's %s has no sliding window, so the file's context is the window: %d tokens"
    system.notify(format:format(architecture.name, windowed.window))
  end
  local more = architecture.metadata and architecture.metadata(traits, job.model.config, refuse)
  for key, value in pairs(more or {}) do
    keys[key] = value
  end
  return description
end
