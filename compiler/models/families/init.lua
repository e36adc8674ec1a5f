-- Which family builds a model: one of ours, by config.json's model_type, or a user's own file.
local custom = require "models.custom"
local json = require "native.json"
local losses = require "losses"
local problem = require "host.problem"
local suggest = require "host.suggest"

local families = {}

---@alias Family fun(g: Builder, config: Config): Value, Value

local BY_MODEL_TYPE = {
  gemma2 = { module = "gemma2", class = "Gemma2ForCausalLM" },
  gemma3 = { module = "gemma3", class = "Gemma3ForConditionalGeneration" },
  gemma3_text = { module = "gemma3", class = "Gemma3ForCausalLM" },
  gemma4 = { module = "gemma4", class = "Gemma4ForConditionalGeneration" },
  gemma4_text = { module = "gemma4", class = "Gemma4ForCausalLM" },
  gemma4_unified = { module = "gemma4", class = "Gemma4UnifiedForConditionalGeneration" },
  gemma4_unified_text = { module = "gemma4", class = "Gemma4UnifiedForCausalLM" },
  gpt2 = { module = "gpt2", class = "GPT2LMHeadModel" },
  gpt_oss = { module = "gpt_oss", class = "GptOssForCausalLM" },
  granite = { module = "granite", class = "GraniteForCausalLM" },
  granitemoe = { module = "granite", class = "GraniteMoeForCausalLM" },
  granitemoehybrid = { module = "granite", class = "GraniteMoeHybridForCausalLM" },
  lfm2 = { module = "lfm2", class = "Lfm2ForCausalLM" },
  llama = { module = "llama", class = "LlamaForCausalLM" },
  ministral3 = { module = "mistral3", class = "Ministral3ForCausalLM" },
  mistral = { module = "mistral", class = "MistralForCausalLM" },
  mistral3 = { module = "mistral3", class = "Mistral3ForConditionalGeneration", headless = "Mistral3Model" },
  mixtral = { module = "mixtral", class = "MixtralForCausalLM" },
  olmo2 = { module = "olmo", class = "Olmo2ForCausalLM" },
  olmo3 = { module = "olmo", class = "Olmo3ForCausalLM" },
  phi = { module = "phi", class = "PhiForCausalLM" },
  phi3 = { module = "phi3", class = "Phi3ForCausalLM" },
  qwen2 = { module = "qwen2", class = "Qwen2ForCausalLM" },
  qwen2_5_vl = { module = "qwen2_5_vl", class = "Qwen2_5_VLForConditionalGeneration" },
  qwen3 = { module = "qwen3", class = "Qwen3ForCausalLM" },
  qwen3_5 = { module = "qwen3_5", class = "Qwen3_5ForConditionalGeneration" },
  qwen3_5_moe = { module = "qwen3_5", class = "Qwen3_5MoeForConditionalGeneration" },
  qwen3_5_moe_text = { module = "qwen3_5", class = "Qwen3_5MoeForCausalLM" },
  qwen3_5_text = { module = "qwen3_5", class = "Qwen3_5ForCausalLM" },
  qwen3_moe = { module = "qwen3_moe", class = "Qwen3MoeForCausalLM" },
  qwen3_vl = { module = "qwen3_vl", class = "Qwen3VLForConditionalGeneration" },
  smollm3 = { module = "smollm3", class = "SmolLM3ForCausalLM" },
}
-- Without "Text", these would name the model that also takes images.
local TEXT_STEMS = { Gemma3ForCausalLM = "Gemma3Text", Qwen3_5ForCausalLM = "Qwen3_5Text" }

---@param config Config
---@param class any
local function refuse(config, class)
  local function name(value)
    return type(value) == "string" and json.encode(value:sub(1, 120)):sub(2, -2) or "unnamed"
  end
  local subject = ("the architecture %s (model_type %s)"):format(name(class), name(config:get "model_type"))
  local model_type, known = name(config:get "model_type"), json.keys(BY_MODEL_TYPE)
  local nearest = suggest.nearest(model_type:match "[^_]*", known, 1) or suggest.nearest(model_type, known)
    or "llama"
  local format = "%s is not supported; the nearest family is %s (%s). To add one, write a Lua file as "
    .. 'docs/reference/families.md describes, and name it with model { ..., architecture = "mine.lua" }'
  problem.raise(config.path, format, subject, nearest, BY_MODEL_TYPE[nearest].class)
end

---@param class string such as LlamaForCausalLM
---@return string class of the same model with a score head
function families.scoring_class(class)
  local stem = TEXT_STEMS[class]
    or class:match "^(.*)For%u" or class:match "^(.*)LMHeadModel$" or class:match "^(.*)Model$" or class
  return stem .. "ForSequenceClassification"
end

---@param config Config
---@param recipe Recipe
---@return Family
---@return FamilyFile? file if it is the user's
function families.find(config, recipe)
  config:record("model_type", config:get "model_type")
  local settings = recipe.settings.model
  if settings.architecture then
    local place = recipe.where "model.architecture"
    return custom.load(settings.architecture, place, config, settings.carried_text)
  end
  local family = BY_MODEL_TYPE[config:get "model_type" or ""]
  local class = (config:list("architectures", "string") or {})[1]
  local scores = family and families.scoring_class(family.class)
  if class and class == scores and not losses.find(recipe.settings.loss).labels then
    problem.raise(config.path, "this model has a score head, so it needs the loss classify or reward_model")
  elseif not family or class and class ~= family.class and class ~= family.headless and class ~= scores then
    refuse(config, class)
  end
  for _, part in ipairs { config, config:section "text_config" } do
    part:require_default { is_causal = true }
    part:require_default(family.module == "gemma4" and {} or { per_layer_config = false }) -- it reads that
  end
  return (require("models.families." .. family.module))
end

return families
