-- What a module's name from one family is called in another, for targets that match nothing.
local meanings = {}

-- A letter for each matmul of a layer: q, k, v, the attention's output, and the MLP's gate, up and down.
local ROLES = {
  q_proj = "q", wq = "q", query = "q", k_proj = "k", wk = "k", key = "k", v_proj = "v", wv = "v", value = "v",
  qkv_proj = "qkv", Wqkv = "qkv", c_attn = "qkv", query_key_value = "qkv", W_pack = "qkv",
  o_proj = "o", out_proj = "o", dense = "o", wo = "o", ["attn.c_proj"] = "o", c_proj = "od",
  gate_proj = "g", w1 = "g", gate_up_proj = "gu",
  up_proj = "u", w3 = "u", fc1 = "u", fc_in = "u", c_fc = "u", dense_h_to_4h = "u",
  down_proj = "d", w2 = "d", fc2 = "d", fc_out = "d", ["mlp.c_proj"] = "d", dense_4h_to_h = "d",
}
local ORDER = "qkvogud"
local WHOLE_MODULES = { lm_head = true, embed_tokens = true, wte = true }

---@param names string[]
---@return string
function meanings.list(names)
  return #names == 1 and names[1] or table.concat(names, ", ", 1, #names - 1) .. " and " .. names[#names]
end

---@param name string the end of a selector
---@param modules string[] the model's, such as "self_attn.q_proj"
---@param for_lora boolean
---@return string? meaning
function meanings.explain(name, modules, for_lora)
  local wanted = ROLES[name]
  if for_lora and WHOLE_MODULES[name] then
    return name .. " takes no LoRA; train it with modules_to_save or train_tokens"
  elseif not wanted then
    return nil
  end
  local found, seen, is_part = {}, {}, false
  for role in ORDER:gmatch "." do
    for _, module in ipairs(wanted:find(role) and modules or {}) do
      local known = ROLES[module] and module or module:match "[^.]*$"
      if (ROLES[known] or ""):find(role) and not seen[known] then
        found[#found + 1], seen[known] = known, true
        is_part = #ROLES[known] > #wanted
      end
    end
  end
  if #found == 0 then
    return wanted == "g" and name .. " has no counterpart, since this MLP has no gate" or nil
  end
  return ("%s is %s%s here"):format(name, is_part and "part of " or "", meanings.list(found))
end

return meanings
