-- Reads a saved PEFT folder. Its tensors decide which modules it adapts, so the config's ways of choosing
-- them (lists, regular expressions, exclusions, layer numbers) need no code.
local configs = require "models.config"
local files = require "native.files"
local fused = require "adapters.fused"
local json = require "native.json"
local problem = require "host.problem"
local regex = require "native.regex"
local safetensors = require "native.safetensors"
local score_head = require "adapters.score_head"
local system = require "native.system"
local values = require "recipe.values"

local peft = {}

---@class LoraTarget
---@field module string
---@field rank integer
---@field alpha number
---@field pieces? string[] the modules that a saved adapter has for each expert, whose number `*` stands for

---What a PEFT folder holds or will hold.
---@class Lora
---@field targets LoraTarget[] in the model's order
---@field dropout number
---@field rslora boolean
---@field dora boolean
---@field whole Replaceable[]
---@field rows TokenRows[]
---@field folder? string that it is loaded from
---@field hash? string of that folder's tensors

-- Each of these makes an adapter something other than LoRA or DoRA.
local SUPPORTED = {
  bias = "none", lora_bias = false, use_qalora = false, use_bdlora = false, layer_replication = false,
  alora_invocation_tokens = false, arrow_config = false, kasa_config = false,
  monteclora_config = false, velora_config = false, megatron_config = false,
}

-- Other values of init_lora_weights rewrite the base weights, or may, and the adapter then means nothing on
-- the model as it was.
local SAFE_STARTS = { "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora" }

peft.TOKEN_ROWS = "token_adapter.trainable_tokens_delta"

---@param module string
---@param part string such as "lora_A.weight"
---@return string
function peft.key(module, part)
  return ("base_model.model.%s.%s"):format(module, part)
end

---@param config Config
local function require_lora(config)
  config:require_default { peft_type = "LORA" }
  config:require_default(SUPPORTED)
  local start = config:get "init_lora_weights"
  if start ~= nil and not values.is_listed(tostring(start):lower(), SAFE_STARTS) then
    local expected = "only starts that leave the base weights as they are: "
    config:refuse("init_lora_weights", expected .. table.concat(SAFE_STARTS, ", "))
  end
end

---The first entry of rank_pattern or alpha_pattern whose key covers the module's path or its dotted tail.
---@param config Config
---@param name string
---@param module string
---@return any
local function from_pattern(config, name, module)
  local entries = config:section(name).values
  for _, key in ipairs(json.keys(entries)) do
    local place, expression = config.path .. ": " .. name, ("\\A(.*\\.)?(%s)$"):format(key)
    if problem.at(place, regex.matches, expression, module) then
      return type(entries[key]) == "number" and entries[key] or config:refuse(name, "numbers")
    end
  end
end

---@param config Config
---@param module string
---@param name? string that the patterns know it by
---@return LoraTarget
local function target_of(config, module, name)
  local rank = from_pattern(config, "rank_pattern", name or module) or config:size("r", 8)
  local alpha = from_pattern(config, "alpha_pattern", name or module) or config:get "lora_alpha" or 8
  return {
    module = module,
    rank = rank > 0 and math.tointeger(rank) or config:refuse("rank_pattern", "whole numbers from 1 up"),
    alpha = type(alpha) == "number" and alpha or config:refuse("lora_alpha", "a number"), -- of either sign
  }
end

---A file's tensors, each of which must be accounted for.
---@class Unclaimed
---@field path string
---@field tensors table<string, { rows: integer, columns: integer }>
local Unclaimed = {}
Unclaimed.__index = Unclaimed

---@param key string
---@param rows integer
---@param columns integer
---@param hint? string
function Unclaimed:claim(key, rows, columns, hint)
  local tensor = self.tensors[key] or problem.raise(self.path, "%s is missing", key)
  if tensor.rows ~= rows or tensor.columns ~= columns then
    local format = "%s is %d x %d, but this model and adapter_config.json need %d x %d%s"
    problem.raise(self.path, format, key, tensor.rows, tensor.columns, rows, columns, hint or "")
  end
  self.tensors[key] = nil
end

---Adapters of each expert's own modules. Their fused form has the sum of their ranks, and their scaling.
---@param config Config
---@param file Unclaimed
---@param linear Linear
---@param pieces string[]
---@return LoraTarget
local function claim_pieces(config, file, linear, pieces)
  local target = target_of(config, linear.module, (pieces[1]:gsub("%*", "0")))
  for expert = 0, (linear.experts or 1) - 1 do
    for _, piece in ipairs(pieces) do
      local module = piece:gsub("%*", expert)
      if target_of(config, module).alpha ~= target.alpha then
        config:refuse("alpha_pattern", "only one alpha for the experts of a layer")
      end
      file:claim(peft.key(module, "lora_A.weight"), target.rank, linear.inputs)
      file:claim(peft.key(module, "lora_B.weight"), linear.outputs // #pieces, target.rank)
    end
  end
  target.alpha = target.alpha * (config:flag("use_rslora", false) and math.sqrt(#pieces) or #pieces)
  target.rank, target.pieces = target.rank * #pieces, pieces
  return target
end

---@param config Config
---@param file Unclaimed
---@param linears Linear[]
---@return LoraTarget[]
local function claim_targets(config, file, linears)
  local targets = {}
  local function factor(path, letter)
    return file.tensors[peft.key(path, ("lora_%s.weight"):format(letter))]
  end
  for _, linear in ipairs(linears) do
    local path, pieces = fused.find(linear, factor)
    if pieces then
      targets[#targets + 1] = claim_pieces(config, file, linear, pieces)
    elseif path then
      local target = target_of(config, linear.module, linear.parameter)
      file:claim(peft.key(path, "lora_A.weight"), (linear.experts or 1) * target.rank, linear.inputs)
      file:claim(peft.key(path, "lora_B.weight"), linear.outputs, (linear.experts or 1) * target.rank)
      if config:flag("use_dora", false) then
        file:claim(peft.key(linear.module, "lora_magnitude_vector"), 1, linear.outputs)
      end
      targets[#targets + 1] = target
    end
  end
  return targets
end

---PEFT takes a name for every module whose path ends with it.
---@param names? string[]
---@param module string
---@return string?
local function name_for(names, module)
  for _, name in ipairs(names or {}) do
    if module:sub(-#name) == name then
      return name
    end
  end
end

local SAME_TEMPLATE = "; if it was trained with added tokens, give the model the same chat_template"

---PEFT also saves tables that were resized but not trained. Those are not in modules_to_save.
---@param config Config
---@param file Unclaimed
---@param tables Tables
---@return Replaceable[]
local function claim_whole(config, file, tables)
  local whole = {}
  for _, held in ipairs(tables.replaceable) do
    local key = peft.key(held.module, "weight")
    if file.tensors[key] then
      local is_table = values.is_listed(held, tables.of_tokens)
      if is_table and tables.tied then
        config:require_default { ensure_weight_tying = false }
      end
      file:claim(key, held.rows, held.columns, is_table and SAME_TEMPLATE or nil)
      local is_listed = name_for(config:list("modules_to_save", "string"), held.module)
      local fixed = not is_listed and held.module ~= score_head.MODULE or nil
      whole[#whole + 1] = { module = held.module, rows = held.rows, columns = held.columns, fixed = fixed }
    end
  end
  return whole
end

---@param config Config
---@param module string
---@param tables Tables
---@return integer[]
local function listed_tokens(config, module, tables)
  local given, tokens = config:get "trainable_token_indices", {}
  local listed = json.is_array(given) and { [tables.embeddings.module] = given }
    or config:section("trainable_token_indices").values
  local ids = listed[name_for(json.keys(listed), module) or ""] or {}
  local expected = ("lists of ids below %d%s"):format(tables.size, SAME_TEMPLATE)
  for index, id in ipairs(json.is_array(ids) and ids or { false }) do
    tokens[index] = math.type(id) == "integer" and id >= 0 and id < tables.size and id
      or config:refuse("trainable_token_indices", expected)
  end
  return tokens
end

---@param config Config
---@param file Unclaimed
---@param tables Tables
---@return TokenRows[]
local function claim_rows(config, file, tables)
  local rows = {}
  for _, held in ipairs(tables.with_rows) do
    local tokens = listed_tokens(config, held.module, tables)
    if #tokens > 0 then
      file:claim(peft.key(held.module, peft.TOKEN_ROWS), #tokens, held.columns)
      rows[#rows + 1] = { module = held.module, tokens = tokens }
    end
  end
  return rows
end

---@param lora Lora
---@return string[]
function peft.modules(lora)
  local modules = {}
  for index, target in ipairs(lora.targets) do
    modules[index] = target.module
  end
  return modules
end

---@param config Config
---@param modules string[]
local function warn_of_idle_targets(config, modules)
  local listed, used, idle = config:get "target_modules", "." .. table.concat(modules, "\n.") .. "\n", {}
  for _, name in ipairs(type(listed) == "table" and listed or {}) do
    idle[#idle + 1] = not used:find("." .. tostring(name) .. "\n", 1, true) and tostring(name) or nil
  end
  if #idle > 0 then
    local format = "warning: %s: the targets %s have no tensors, and are left out"
    system.notify(format:format(config.path, table.concat(idle, ", ")))
  end
end

---A run's output and its checkpoints keep each adapter one folder down, and PEFT once saved pickles.
---@param folder string
local function require_adapter(folder)
  local function has(path)
    return files.exists(files.join(folder, path))
  end
  if files.is_folder(folder) and not has "adapter_config.json" then
    for _, name in ipairs(files.list(folder)) do
      if has(name .. "/adapter_config.json") then
        local format = "there is no adapter_config.json here; did you mean %s?"
        problem.raise(folder, format, files.join(folder, name))
      end
    end
  elseif has "adapter_model.bin" and not has "adapter_model.safetensors" then
    problem.raise(folder, "adapter_model.bin is a pickle, which qlc does not read; save it again with PEFT")
  end
end

---@param folder string
---@param model Model
---@param tables Tables
---@return Lora
function peft.read(folder, model, tables)
  require_adapter(folder)
  local config = configs.read(files.join(folder, "adapter_config.json"))
  require_lora(config)
  config:require_default(model.mixture and {} or { target_parameters = false })
  local path = files.join(folder, "adapter_model.safetensors")
  local file = setmetatable({ path = path, tensors = {} }, Unclaimed)
  local tensors, hash = safetensors.describe(path)
  for _, tensor in ipairs(tensors) do
    file.tensors[tensor.name] = not (model.scoring and tensor.name:find "%.lm_head%.") and tensor or nil
  end
  local head = file.tensors[peft.key(score_head.MODULE, "weight")]
  if head then
    score_head.check(folder, head.rows, model)
  end
  local dropout = config:number("lora_dropout", 0)
  local lora = {
    targets = claim_targets(config, file, model.linears),
    dropout = dropout < 1 and dropout or config:refuse("lora_dropout", "a rate below 1"),
    rslora = config:flag("use_rslora", false),
    dora = config:flag("use_dora", false),
    whole = claim_whole(config, file, tables),
    rows = claim_rows(config, file, tables),
    folder = folder,
    hash = hash,
  }
  local stray = json.keys(file.tensors)[1]
  if stray or #lora.targets == 0 then
    local expected = peft.key(model.linears[1].module, "lora_A.weight")
    problem.raise(path, "found the key %s, where keys such as %s were expected", stray or "(none)", expected)
  end
  local modules = peft.modules(lora)
  for _, target in ipairs(lora.targets) do
    table.move(target.pieces or {}, 1, #(target.pieces or {}), #modules + 1, modules)
  end
  warn_of_idle_targets(config, modules)
  return lora
end

return peft
