-- The adapters as one GGUF file, which llama.cpp and Ollama apply to their own copy of the base model.
local architectures = require "export.gguf.architectures"
local cards = require "export.cards"
local file = require "export.gguf.file"
local forward = require "serve.forward"
local peft = require "adapters.peft"
local problem = require "host.problem"
local shares_of = require "export.gguf.shares"
local stacks = require "adapters.stack"
local tensors = require "native.tensors"
local traits_of = require "export.gguf.traits"

local gguf = {}

-- What an adapter may hold besides A and B, by the recipe's name for it.
local INEXPRESSIBLE = {
  { field = "dora", setting = "dora" }, { field = "whole", setting = "modules_to_save" },
  { field = "embedding_rows", setting = "train_tokens or added tokens" },
  { field = "head_rows", setting = "train_tokens or added tokens" },
}

---@param job Job
---@return Architecture
function gguf.check(job)
  local architecture, remedy = architectures.of(job), "export a merged model instead"
  for _, adapter in ipairs(job.adapters) do
    for _, feature in ipairs(INEXPRESSIBLE) do
      if adapter[feature.field] then
        local format = "a GGUF adapter cannot express %s, which the adapter '%s' uses; %s"
        local place = job.recipe.where("adapters." .. adapter.name)
        problem.raise(place, format, feature.setting, adapter.name, remedy)
      end
    end
  end
  local terms = stacks.terms_by_module(job.adapters)
  for _, linear in ipairs(job.model.linears) do
    if linear.experts and terms[linear.module] then
      local place = job.recipe.where("adapters." .. terms[linear.module][1].adapter)
      problem.raise(place, "qlc writes no GGUF adapter for routed experts; %s", remedy)
    end
  end
  return architecture
end

---@param matrices string[] each of that many rows
---@param rows integer
---@param order? integer[] the rows to take, from 0
---@return string
local function side_by_side(matrices, rows, order)
  local pieces = {}
  for row = 1, order and #order or rows do
    local source = order and order[row] or row - 1
    for _, matrix in ipairs(matrices) do
      pieces[#pieces + 1] = matrix:sub(source * #matrix // rows + 1, (source + 1) * #matrix // rows)
    end
  end
  return table.concat(pieces)
end

---Several adapters become one: their A's one above the other, and their scaled B's side by side.
---@param session Session
---@param linear Linear
---@param terms Term[]
---@param share Share
---@return GgufTensor a
---@return GgufTensor b
local function module_tensors(session, linear, terms, share)
  local name, rank = share.name, 0
  for _, term in ipairs(terms) do
    rank = rank + term.target.rank
  end
  local function matrices(letter)
    local read = {}
    for index, term in ipairs(terms) do
      local key, factor = peft.key(linear.module, "lora_" .. letter .. ".weight"), term.target.scale
      read[index] = tensors.read(session, "adapter " .. term.adapter, key, letter == "B" and factor or 1)
    end
    return read
  end
  local a = { name = name .. ".weight.lora_a", shape = { linear.inputs, rank }, type = file.TYPES.F32 }
  local b = { name = name .. ".weight.lora_b", shape = { rank, share.row_count }, type = file.TYPES.F32 }
  function a.write(put)
    local stacked = table.concat(matrices "A")
    for first = 0, #stacked - 1, #stacked // rank do -- a row, as a matrix of one column
      local row = stacked:sub(first + 1, first + #stacked // rank)
      put(share.column_order and side_by_side({ row }, linear.inputs, share.column_order) or row)
    end
  end
  function b.write(put)
    put(side_by_side(matrices "B", linear.outputs, share.row_order))
  end
  return a, b
end

---@param job Job
---@param path string
function gguf.write(job, path)
  local session <close> = forward.open_adapters(job)
  local terms, list = stacks.terms_by_module(job.adapters), {}
  local architecture, traits = gguf.check(job), traits_of(job.model)
  for _, linear in ipairs(job.model.linears) do
    local own = terms[linear.module]
    local shares = own and shares_of(architecture, traits, linear.module, linear.outputs, linear.inputs)
    for _, share in ipairs(shares or {}) do
      list[#list + 1], list[#list + 2] = module_tensors(session, linear, own, share)
    end
  end
  local metadata = {
    ["general.architecture"] = architecture.base_name or architecture.name,
    ["general.type"] = "adapter", ["adapter.type"] = "lora",
    ["adapter.lora.alpha"] = 0.0, -- no further scaling: each module's own is in its B
    ["general.description"] = cards.gguf(job),
  }
  file.write(path, metadata, list)
end

return gguf
