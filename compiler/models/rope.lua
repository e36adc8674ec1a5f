-- Rotary frequencies, from either spelling of a config: rope_theta with rope_scaling, or rope_parameters.
local rope = {}

---@alias RopeScaling fun(frequency: number, parameters: Config, config: Config): number

---@type table<string, RopeScaling>
local SCALINGS = {}

function SCALINGS.default(frequency)
  return frequency
end

function SCALINGS.linear(frequency, parameters)
  return frequency / parameters:positive "factor"
end

-- Slow waves are stretched, fast ones are kept, and those between are blended.
function SCALINGS.llama3(frequency, parameters, config)
  local key = "original_max_position_embeddings"
  local original = config:get(key) and config:size(key) or parameters:size(key)
  local low, high = parameters:number "low_freq_factor", parameters:number "high_freq_factor"
  local kept = math.min(1, math.max(0, (original * frequency / (2 * math.pi) - low) / (high - low)))
  return (1 - kept) * frequency / parameters:positive "factor" + kept * frequency
end

---@param config Config
---@param head_size integer
---@return number[]
function rope.frequencies(config, head_size)
  local parameters = config:section(config:get "rope_scaling" and "rope_scaling" or "rope_parameters")
  config:require_default { partial_rotary_factor = 1 }
  parameters:require_default { partial_rotary_factor = 1 }
  local theta = parameters:positive("rope_theta", config:positive("rope_theta", 10000))
  local key = parameters:get "rope_type" and "rope_type" or "type"
  local scaling = SCALINGS[parameters:record("rope_type", parameters:get(key) or "default", "default")]
    or parameters:refuse(key, '"default", "linear" or "llama3"')
  local frequencies = {}
  for pair = 0, head_size // 2 - 1 do
    -- Rounded to fp32 as the kernels will, so that the plan's bytes do not depend on the C library's pow.
    local frequency = scaling(theta ^ (-2 * pair / head_size), parameters, config)
    frequencies[pair + 1] = string.unpack("f", string.pack("f", frequency))
  end
  return frequencies
end

return rope
