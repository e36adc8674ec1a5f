-- Blocks that take attention's place in hybrid models, and carry a state along the tokens.
local graphs = require "native.graph"

local recurrent = {}

---@param config Config
---@param key string
---@param default integer
---@return integer
function recurrent.taps(config, key, default)
  local taps = config:size(key, default)
  return taps <= graphs.MAX_TAPS and taps or config:refuse(key, ("at most %d"):format(graphs.MAX_TAPS))
end

---LFM2's: a convolution between two gates.
---@param g Builder
---@param path string
---@param x Value
---@param taps integer
---@return Value
function recurrent.short_convolution(g, path, x, taps)
  local width = x.columns
  local before, after, u = g:split(g:linear(path .. ".in_proj", x, 3 * width), width, width, width)
  g:within(path)
  local mixed = g:convolution(path .. ".conv", g:mul(before, u), taps)
  return g:linear(path .. ".out_proj", g:mul(after, mixed), width)
end

---@class DeltaNetSizes
---@field key_heads integer
---@field heads integer of values
---@field key_size integer
---@field value_size integer
---@field taps integer

---@param config Config
---@return DeltaNetSizes
function recurrent.delta_net_sizes(config)
  local function state_size(key)
    local size = config:size(key, 128)
    return size % 8 == 0 and size <= graphs.MAX_STATE_SIZE and size
      or config:refuse(key, ("8, 16 and so on to %d"):format(graphs.MAX_STATE_SIZE))
  end
  local key_heads, heads = config:size("linear_num_key_heads", 16), config:size("linear_num_value_heads", 32)
  if heads % key_heads ~= 0 then
    config:refuse("linear_num_key_heads", "a divisor of linear_num_value_heads")
  elseif config:activation("hidden_act", "silu") ~= "silu" then
    config:refuse("hidden_act", 'only "silu" in a DeltaNet')
  end
  return {
    key_heads = key_heads, heads = heads, taps = recurrent.taps(config, "linear_conv_kernel_dim", 4),
    key_size = state_size "linear_key_head_dim", value_size = state_size "linear_value_head_dim",
  }
end

---Gated DeltaNet, under Qwen3.5's names.
---@param g Builder
---@param sizes DeltaNetSizes
---@param path string
---@param x Value
---@param eps number of its norm
---@return Value
function recurrent.delta_net(g, sizes, path, x, eps)
  local values = sizes.heads * sizes.value_size
  local qkv = g:linear(path .. ".in_proj_qkv", x, 2 * sizes.key_heads * sizes.key_size + values)
  local b, a = g:linear(path .. ".in_proj_b", x, sizes.heads), g:linear(path .. ".in_proj_a", x, sizes.heads)
  local gate = g:linear(path .. ".in_proj_z", x, values)
  qkv = g:convolution(path .. ".conv1d", qkv, sizes.taps, { silu = true })
  local read = g:delta_rule(path, qkv, a, b, { key_size = sizes.key_size, value_size = sizes.value_size })
  local normed = g:rmsnorm(path .. ".norm", read, eps, { head_size = sizes.value_size })
  return g:linear(path .. ".out_proj", g:mul(g:activation("silu", gate), normed), x.columns)
end

return recurrent
