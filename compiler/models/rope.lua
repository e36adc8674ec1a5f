-- Rotary frequencies, from either spelling of a config: rope_theta with rope_scaling, or rope_parameters.
local with = require "host.with"

local rope = {}

---@alias Yarn { factor: number, original: integer, truncates: boolean }

---@class Rope
---@field frequencies number[]
---@field scale? number of the cosines and sines
---@field long_frequencies? number[] for examples longer than `long_above`
---@field long_above? integer
---@field growth? Growth
---@field theta? number the base before any scaling; this and `yarn` are for exports
---@field yarn? Yarn if it blends as YaRN does by default

---The scale at a position is multiplied by 1 + rate * ln(1 + position // period).
---@alias Growth { rate: number, period: integer }

---@class RopeOptions
---@field theta? number the default
---@field fraction? number the default partial_rotary_factor; without one, whole heads must rotate
---@field original_length? integer the default original_max_position_embeddings, which beats a nested one
---@field aliases? table<string, string> of rope types
---@field layer_type? string the part of rope_parameters to read

---@param frequencies number[]
---@param change fun(frequency: number, index: integer): number
---@return number[]
local function map(frequencies, change)
  local changed = {}
  for index, frequency in ipairs(frequencies) do
    changed[index] = change(frequency, index)
  end
  return changed
end

---@param parameters Config
---@param config Config
---@param options RopeOptions
---@return integer
local function original_length(parameters, config, options)
  local key = "original_max_position_embeddings"
  return (config:get(key) or options.original_length) and config:size(key, options.original_length)
    or parameters:size(key)
end

---@alias Scaling fun(plain: number[], own: Config, all: Config, options: RopeOptions, theta: number): Rope

---@type table<string, Scaling>
local SCALINGS = {}

function SCALINGS.default(frequencies)
  return { frequencies = frequencies }
end

function SCALINGS.linear(frequencies, parameters)
  local factor = parameters:positive "factor"
  local function stretch(frequency)
    return frequency / factor
  end
  return { frequencies = map(frequencies, stretch) }
end

-- Slow waves are stretched, fast ones are kept, and those between are blended.
function SCALINGS.llama3(frequencies, parameters, config, options)
  local original, factor = original_length(parameters, config, options), parameters:positive "factor"
  local low, high = parameters:number "low_freq_factor", parameters:number "high_freq_factor"
  local function blend(frequency)
    local kept = math.min(1, math.max(0, (original * frequency / (2 * math.pi) - low) / (high - low)))
    return (1 - kept) * frequency / factor + kept * frequency
  end
  return { frequencies = map(frequencies, blend) }
end

-- Each wave has its own stretch, from one list within the original length and from another beyond it.
function SCALINGS.longrope(frequencies, parameters, config, options)
  local function stretched(key)
    local factors = parameters:factors(key, #frequencies)
    return map(frequencies, function(frequency, index)
      return frequency / factors[index]
    end)
  end
  parameters:require_default { short_mscale = false, long_mscale = false }
  local original = original_length(parameters, config, options)
  local factor = parameters:optional_positive "factor" or config:size "max_position_embeddings" / original
  return {
    frequencies = stretched "short_factor", long_frequencies = stretched "long_factor", long_above = original,
    scale = parameters:optional_positive "attention_factor"
      or math.sqrt(1 + math.log(math.max(factor, 1)) / math.log(math.max(original, 2))),
  }
end

---@param parameters Config
---@param factor number
---@return number scale of the cosines and sines
local function yarn_scale(parameters, factor)
  local function scale_at(slope)
    return 1 + 0.1 * slope * math.log(math.max(factor, 1))
  end
  local above, below = parameters:number("mscale", 0), parameters:number("mscale_all_dim", 0)
  return parameters:optional_positive "attention_factor"
    or above > 0 and below > 0 and scale_at(above) / scale_at(below) or scale_at(1)
end

-- Waves that turn beta_fast times in the original length are kept, those that turn beta_slow times are
-- stretched, and those between are blended by their index.
function SCALINGS.yarn(frequencies, parameters, config, options, theta)
  local key, longest = "original_max_position_embeddings", "max_position_embeddings"
  local original = (config:get(key) or parameters:get(key)) and original_length(parameters, config, options)
    or config:record(key, config:unrecorded():size(longest))
  local factor = parameters:has "factor" and not parameters:get "factor" and config:size(longest) / original
    or parameters:positive "factor"
  local function index_of(turns)
    return #frequencies * math.log(original / (2 * math.pi * turns), theta)
  end
  local low = index_of(parameters:positive("beta_fast", 32))
  local high = index_of(parameters:positive("beta_slow", 1))
  if options.layer_type then -- transformers overlooks it there
    parameters:require_default { truncate = true }
  end
  local truncates = parameters:flag("truncate", true)
  if truncates then
    low, high = math.floor(low), math.ceil(high)
  end
  low, high = math.max(low, 0), math.min(high, 2 * #frequencies - 1)
  local function blend(frequency, index)
    local stretched = math.min(1, math.max(0, (index - 1 - low) / (high == low and 0.001 or high - low)))
    return stretched * frequency / factor + (1 - stretched) * frequency
  end
  local is_usual = math.floor(low) == math.max(math.floor(index_of(32)), 0)
    and math.ceil(high) == math.min(math.ceil(index_of(1)), 2 * #frequencies - 1)
  return {
    frequencies = map(frequencies, blend), scale = yarn_scale(parameters, factor),
    yarn = is_usual and { factor = factor, original = original, truncates = truncates } or nil,
  }
end

---@param theta number
---@param size integer how many of a head's elements rotate
---@return Rope
function rope.plain(theta, size)
  local frequencies = {}
  for pair = 0, size // 2 - 1 do
    frequencies[pair + 1] = theta ^ (-2 * pair / size)
  end
  return { frequencies = frequencies, theta = theta }
end

---@param parameters Config
---@param config Config
---@param head_size integer
---@param default? number
---@return integer
local function rotated_size(parameters, config, head_size, default)
  local key = "partial_rotary_factor"
  local holder = parameters:get(key) and parameters or config
  if not default then
    holder:require_default { [key] = 1 }
  end
  local size = math.floor(head_size * holder:positive(key, default or 1))
  return size > 0 and size <= head_size and size % 2 == 0 and size
    or holder:refuse(key, ("a share that rotates an even number of a head's %d elements"):format(head_size))
end

---@param config Config
---@param layer_type? string
---@return Config section that holds the settings of RoPE's type
function rope.parameters(config, layer_type)
  local newer = config:section "rope_parameters"
  newer = layer_type and newer:section(layer_type) or newer
  return config:get "rope_scaling" and config:section "rope_scaling" or newer
end

---The unscaled RoPE of the layers with a window, in families where they have their own.
---@param config Config
---@param head_size integer
---@param default number theta
---@return Rope
function rope.sliding(config, head_size, default)
  local parameters = config:section("rope_parameters"):section "sliding_attention"
  parameters:require_default { rope_type = "default", type = "default", partial_rotary_factor = 1 }
  local theta = parameters:unrecorded():positive("rope_theta", default)
  return rope.plain(config:record("rope_local_base_freq", theta, 10000), head_size)
end

---@param config Config
---@param head_size integer
---@param options? RopeOptions
---@return Rope
function rope.read(config, head_size, options)
  options = options or {}
  config:require_default { rope_interleaved = false }
  local parameters = rope.parameters(config, options.layer_type)
  local holder = parameters:get "rope_theta" and parameters or config
  local theta = holder:positive("rope_theta", options.theta or 10000)
  local key = parameters:get "rope_type" and "rope_type" or "type"
  local kind = parameters:get(key) or "default"
  local scaling = SCALINGS[parameters:record("rope_type", (options.aliases or {})[kind] or kind, "default")]
    or parameters:refuse(key, '"default", "linear", "llama3", "longrope" or "yarn"')
  local size = rotated_size(parameters, config, head_size, options.fraction)
  local plain = rope.plain(theta, size)
  return with(plain, scaling(plain.frequencies, parameters, config, options, theta))
end

return rope
