-- Which weights are quantized, and how. A checkpoint in FP8, MXFP4 or bitsandbytes' formats keeps its own.
local configs = require "models.config"
local files = require "native.files"
local tensor_names = require "models.tensor_names"

local quantization = {}

local HEAD = "lm_head"
local BYTES = { nf4 = 0.5, fp4 = 0.5, int8 = 1, fp8 = 1, mxfp4 = 0.53 }
-- The scales and state that lie beside a quantized weight. `*` stands for any text.
quantization.PARTS = { "*.weight.*", "*.SCB", "*.weight_format", "*.weight_scale_inv", "*.activation_scale" }

---@alias Block { rows: integer, columns: integer }

---@class Quantized
---@field module string
---@field kind "nf4"|"fp4"|"int8"|"fp8"|"mxfp4"
---@field block? Block what shares one of FP8's scales, if not the whole tensor
---@field double_quant? boolean
---@field stored? boolean the model's files hold it in this format
---@field decoded_once? boolean fingerprints hash this name

---@alias FormatOf fun(module: string): string?, boolean?

---transformers takes each entry as a regular expression for the path's first parts, or as the path's end.
---Of regular expressions, configs use only `.*`.
---@param module string
---@param skipped string[]
---@return boolean
local function is_skipped(module, skipped)
  for _, entry in ipairs(skipped) do
    local pattern = entry:gsub("[^%w_.*]", "%%%0"):gsub("%.$", "")
    if (module .. "."):find("^" .. pattern .. "%.") or module:sub(-#entry) == entry then
      return true
    end
  end
  return false
end

---@param settings Config
---@param key string
---@param renames Rename[]
---@return string[]
local function skipped_modules(settings, key, renames)
  local skipped = {}
  for index, entry in ipairs(settings:list(key, "string") or { HEAD }) do
    skipped[index] = tensor_names.renamed(entry, renames)
  end
  return skipped
end

---@param settings Config
---@return Block? block none if a tensor has one scale
local function fp8_block(settings)
  local key = "weight_block_size"
  if settings:get(key) == nil then
    return not settings:has(key) and { rows = 128, columns = 128 } or nil
  end
  local block = {}
  for index, side in ipairs(settings:unrecorded():factors(key, 2)) do
    block[index] = side <= configs.MAX_SIZE and math.tointeger(side)
      or settings:refuse(key, "two whole numbers up to " .. configs.MAX_SIZE)
  end
  return { rows = block[1], columns = block[2] }
end

---@param settings Config
---@param model Model
---@return FormatOf
local function fp8_by_config(settings, model)
  settings:require_default { fmt = "e4m3", modules_to_convert = false }
  local key = settings:get "ignored_layers" and "ignored_layers" or "modules_to_not_convert"
  local skipped = skipped_modules(settings, key, model.renames)
  return function(module)
    return not is_skipped(module, skipped) and "fp8" or nil
  end
end

---@param settings Config
---@param model Model
---@return FormatOf
local function bitsandbytes_by_config(settings, model)
  settings:require_default { llm_int8_has_fp16_weight = false }
  local kind = settings:get "bnb_4bit_quant_type" or "fp4"
  if settings:get "load_in_8bit" == true then
    kind = "int8"
  elseif settings:get "load_in_4bit" ~= true then
    settings:refuse("load_in_4bit", "only bitsandbytes' 4-bit and 8-bit checkpoints")
  elseif kind ~= "nf4" and kind ~= "fp4" then
    settings:refuse("bnb_4bit_quant_type", '"nf4" or "fp4"')
  end
  local double_quant = kind ~= "int8" and settings:get "bnb_4bit_use_double_quant" == true
  local skipped = skipped_modules(settings, "llm_int8_skip_modules", model.renames)
  return function(module)
    return not is_skipped(module, skipped) and kind or nil, double_quant
  end
end

---@param settings Config
---@param model Model
---@return FormatOf
local function mxfp4_by_config(settings, model)
  if not model.mixture then
    settings:refuse("quant_method", '"mxfp4" only for routed experts')
  end
  return function(module)
    return module:find "%.experts%.[%a_]+$" and "mxfp4" or nil
  end
end

local BY_CONFIG = { bitsandbytes = bitsandbytes_by_config, fp8 = fp8_by_config, mxfp4 = mxfp4_by_config }

---@param model Model
---@return FormatOf? format_of none unless the tensors' names are here
local function format_by_files(model)
  local names = tensor_names.read(model)
  return names and function(module)
    for _, kind in ipairs { "nf4", "fp4" } do
      if names[module .. ".weight.quant_state.bitsandbytes__" .. kind] then
        return kind, names[module .. ".weight.nested_absmax"] ~= nil
      end
    end
    if names[module .. ".weight_scale_inv"] then
      return "fp8"
    elseif names[module .. "_blocks"] then
      return "mxfp4"
    end
    return names[module .. ".SCB"] and "int8" or nil, false
  end or nil
end

---A stack is as its first expert is. Its blocks must not cross from one tensor into the next.
---@param settings Config
---@param linear Linear
---@param kind? string
local function require_stackable(settings, linear, kind)
  local block, rows = kind == "fp8" and fp8_block(settings), linear.outputs // #linear.stored
  if kind == "fp8" and not (linear.stored[1]:find "%*" and block and rows % block.rows == 0) then
    settings:refuse("weight_block_size", "experts in FP8 only one by one, in blocks that divide their rows")
  elseif kind == "mxfp4" and linear.inputs % 32 ~= 0 then
    settings:refuse("quant_method", "MXFP4 only for experts whose inputs are a multiple of 32")
  elseif kind and kind ~= "fp8" and kind ~= "mxfp4" then
    settings:refuse("quant_method", "no experts that bitsandbytes has quantized; name the 16-bit model")
  end
end

---The weights that the checkpoint holds quantized. Its tensors' names decide if they are here, and otherwise
---config.json does.
---@param model Model
---@return Quantized[]? weights none for an ordinary checkpoint
function quantization.of_checkpoint(model)
  local settings = model.config:section "quantization_config"
  if next(settings.values) == nil then
    return nil
  end
  local by_config = BY_CONFIG[settings:get "quant_method" or "bitsandbytes"]
    or settings:refuse("quant_method", '"bitsandbytes", "fp8" or "mxfp4"')
  local format_of, stored, weights = by_config(settings, model), not model.random, {}
  local by_files = stored and format_by_files(model)
  format_of = by_files or format_of
  local function add(module, decoded_once, stored_as)
    local kind, double_quant = format_of(stored_as or module)
    weights[#weights + 1] = kind and {
      module = module, kind = kind, double_quant = double_quant, stored = stored, decoded_once = decoded_once,
      block = kind == "fp8" and fp8_block(settings) or nil,
    }
    return kind
  end
  for _, linear in ipairs(model.linears) do
    if linear.experts and (by_files or by_config ~= bitsandbytes_by_config) then -- which leaves experts alone
      local first = linear.stored[1]:gsub("%*", "0"):gsub("%.weight$", "")
      require_stackable(settings, linear, add(linear.module, nil, first))
    elseif not linear.parameter then
      add(linear.module)
    end
  end
  add(HEAD, true) -- it runs in chunks, each of which would dequantize it again
  return weights[1] and weights
end

---About the size of what is read from its files, taking 16 bits for what is not quantized.
---@param model Model
---@return number
function quantization.stored_bytes(model)
  local bytes, sizes = 2 * model.parameters, { [HEAD] = model.head.rows * model.head.columns }
  for _, linear in ipairs(model.linears) do
    sizes[linear.module] = (linear.experts or 1) * linear.inputs * linear.outputs
  end
  for _, weight in ipairs(model.quantized or {}) do
    bytes = bytes - sizes[weight.module] * (2 - BYTES[weight.kind])
  end
  return bytes
end

---@param name string of a tensor
---@return string? weight whose part it is
function quantization.owner_of_part(name)
  for _, pattern in ipairs(quantization.PARTS) do
    if files.matches(pattern, name) then
      return (name:match "^(.*)%.weight%." or name:match "^(.*)%.") .. ".weight"
    end
  end
  return nil
end

---@param model Model
---@param quant { kind: string, double_quant?: boolean } the recipe's
---@return Quantized[]
function quantization.resolve(model, quant)
  local weights = {}
  for _, linear in ipairs(quant.kind == "none" and {} or model.linears) do
    weights[#weights + 1] = not linear.router -- it is small, and its errors would send tokens elsewhere
      and { module = linear.module, kind = quant.kind, double_quant = quant.double_quant } or nil
  end
  return model.quantized or weights
end

return quantization
