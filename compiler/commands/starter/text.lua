-- The text of the recipe that `qlc init` writes.
local columns = require "data.columns"

---@class Draft
---@field model string a folder as the recipe sees it, or a hub id
---@field data string likewise
---@field is_hub_data boolean
---@field split? string
---@field subset? string
---@field needs? RowNeeds
---@field empty_answers? string
---@field overlong? string
---@field length_remark? string
---@field holdout? number
---@field gpu? string

local AS_CHAT = 'row.prompt = { { role = "user", content = row.prompt } }'
local AS_TEXT = 'row.prompt = row.prompt .. "\\n\\n"'
local FORMAT = [[format = function(row)
      if %s then
        %s
      end
    end]]

---A bare question needs something between it and its answer. A pair's `prompt` may have that already.
---@param needs RowNeeds
---@return string? statement
local function framing(needs)
  local names = needs.has_plain_prompt and needs.guess and needs.guess.names or {}
  local is_bare = names.completion or (names.prompt or "prompt") ~= "prompt"
  return is_bare and (needs.has_template and AS_CHAT or AS_TEXT) or nil
end

---@param needs RowNeeds
---@return string? setting which also skips the rows that are not whole
local function format_of(needs)
  local tests, statements = {}, {}
  for index, name in ipairs(needs.needed) do
    tests[index] = columns.access(name) .. (name:lower() == "label" and " ~= nil" or "")
  end
  for index, name in ipairs(needs.joined) do
    statements[index] = columns.joining(needs.question, name)
  end
  statements[#statements + 1] = framing(needs)
  statements[#statements + 1] = "return row"
  local format = FORMAT:format(table.concat(tests, " and "), table.concat(statements, "\n        "))
  return (statements[2] or needs.has_nulls) and format or nil
end

---@param draft Draft
---@return string
local function dataset(draft)
  local lines, needs = {}, draft.needs
  local function add(setting, remark)
    lines[#lines + 1] = setting and ("    %s,%s\n"):format(setting, remark and " -- " .. remark or "") or nil
  end
  local skips_template = needs and needs.has_plain_prompt and needs.has_template and not framing(needs)
  add((draft.is_hub_data and "hub = " or "") .. columns.quoted(draft.data),
    skips_template and "its prompts are used as written, without the chat template" or nil)
  add(draft.subset and "subset = " .. columns.quoted(draft.subset))
  add(draft.split and "split = " .. columns.quoted(draft.split))
  if needs and needs.guess then
    add(columns.naming(needs.guess), "a guess: check it with qlc data")
  end
  add(needs and format_of(needs))
  add(needs and needs.ignored[1] and columns.ignoring(needs.ignored), "the model will not see these")
  add(draft.overlong and "overlong = " .. columns.quoted(draft.overlong), draft.length_remark)
  add(draft.empty_answers and "empty_answers = " .. columns.quoted(draft.empty_answers))
  add(draft.holdout and "holdout = " .. draft.holdout)
  return "dataset {\n" .. table.concat(lines) .. "  }"
end

---@param draft Draft
---@return string
return function(draft)
  local lines, needs = {}, draft.needs or {}
  local function add(key, value, remark)
    lines[#lines + 1] = ("  %-8s = %s,%s\n"):format(key, value, remark and " -- " .. remark or "")
  end
  local model, lora = columns.quoted(draft.model), "rank = 16, alpha = 32"
  if needs.has_messages and not needs.has_template then
    add("model", ('model { %s, chat_template = "chatml" }'):format(model), "it has no template of its own")
    lora = lora .. ', train_tokens = { "<|im_start|>", "<|im_end|>" }'
  else
    add("model", "model " .. model)
  end
  add("adapters", ("{ lora { %s } }"):format(lora))
  if needs.labels then
    local remark = needs.labels == "1" and "regression" or nil
    add("loss", ("classify { labels = %s }"):format(needs.labels), remark)
  elseif needs.is_prompt then
    add("loss", 'grpo { rewards = { reward "task" } }', "give it a score function, or --reward task=COMMAND")
  elseif needs.is_judged then
    add("loss", "kto { beta = 0.1 }", "answers that are labelled as good or bad")
  elseif needs.has_margin then
    add("loss", "reward_model {}", "pairs with a margin")
  elseif not needs.is_pair then
    add("loss", "sft {}")
  elseif needs.has_template then
    add("loss", "dpo { beta = 0.1 }", "pairs, for a model that already chats; or reward_model {}")
  else
    add("loss", "orpo { beta = 0.1 }", "pairs, for a base model; or reward_model {}")
  end
  add("data", dataset(draft))
  add("train", "{ global_batch = 8, epochs = 1 }")
  if draft.gpu then
    add("hardware", ("gpus { %s }"):format(columns.quoted(draft.gpu)), "the card that will run it")
  end
  return "return recipe {\n" .. table.concat(lines) .. "}\n"
end
