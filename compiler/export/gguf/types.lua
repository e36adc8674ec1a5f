-- Which of GGUF's types each tensor takes under a --dtype, as llama-quantize chooses them.
local TYPES = require("export.gguf.file").TYPES
local tensors = require "native.tensors"

local types = {}

-- llama.cpp's general.file_type for each --dtype.
types.FILE_TYPES = { F32 = 0, F16 = 1, Q8_0 = 7, Q4_K_M = 15, BF16 = 32 }

-- For rows that a type's blocks do not divide.
local FALLBACKS = { Q4_K = "Q5_0", Q5_K = "Q5_1", Q6_K = "Q8_0", Q5_0 = "F16", Q5_1 = "F16", Q8_0 = "F16" }
local ALWAYS_F32 = {
  position_embd = true, ssm_conv1d = true, ["shortconv.conv"] = true, per_layer_model_proj = true,
  ffn_gate_inp = true,
}
local VALUES = { attn_v = true, attn_qkv = true }
-- Q4_K_M in a model with exactly eight experts, as Mixtral has.
local WITH_EIGHT = { attn_k = "Q8_0", attn_v = "Q8_0", attn_qkv = "Q8_0", attn_output = "Q5_K" }

---@param at integer from 0
---@param count integer
---@return boolean whether it is in the outer eighths, or a third one between them
local function is_sensitive(at, count)
  return at < count // 8 or at >= 7 * count // 8 or (at - count // 8) % 3 == 2
end

---Q4_K_M gives more bits to the head, and to some layers' values and down projections.
---@param list Placed[]
---@param tied boolean
---@param layers integer
---@return table<Placed, boolean>
local function favoured_in(list, tied, layers)
  local favoured, values = {}, {}
  for _, placed in ipairs(list) do
    favoured[placed] = placed.kind:find(tied and "token_embd$" or "^output$") ~= nil
      or placed.kind:find "^ffn_down" and is_sensitive(placed.layer, layers)
    values[#values + 1] = VALUES[placed.kind] and not placed.is_vector and placed or nil
  end
  for number, placed in ipairs(values) do
    favoured[placed] = is_sensitive(number - 1, #values)
  end
  return favoured
end

---@param dtype string
---@param list Placed[] in the model's order
---@param tied boolean whether the embeddings are the head too
---@param traits Traits
---@return integer[] chosen a type for each
function types.choose(dtype, list, tied, traits)
  local favoured, chosen = favoured_in(list, tied, #traits.layers), {}
  local fixed = traits.mixture and traits.mixture.experts == 8 and WITH_EIGHT or {}
  for index, placed in ipairs(list) do
    local name = (placed.is_vector or ALWAYS_F32[placed.kind]) and "F32"
      or dtype == "Q4_K_M" and (fixed[placed.kind] or favoured[placed] and "Q6_K" or "Q4_K") or dtype
    while tensors.row_bytes(TYPES[name], placed.columns) == 0 do
      name = FALLBACKS[name]
    end
    chosen[index] = TYPES[name]
  end
  return chosen
end

return types
