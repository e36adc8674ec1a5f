-- The whole model as one GGUF file, with the adapters merged in. Memory holds one matrix at a time.
local architectures = require "export.gguf.architectures"
local cards = require "export.cards"
local describe = require "export.gguf.hyperparameters"
local drafts = require "export.drafts"
local file = require "export.gguf.file"
local files = require "native.files"
local forward = require "serve.forward"
local json = require "native.json"
local merged = require "export.merged"
local modelfile = require "export.gguf.modelfile"
local problem = require "host.problem"
local shares_of = require "export.gguf.shares"
local speeches = require "serve.speech"
local system = require "native.system"
local tensors = require "native.tensors"
local traits_of = require "export.gguf.traits"
local types = require "export.gguf.types"
local vocabulary = require "export.gguf.vocabulary"
local with = require "host.with"

local HEAD, QUANTIZATION_VERSION = "lm_head", 2
local PRECISIONS = { bfloat16 = "bf16", float16 = "fp16" }
local QKV = { attn_q = true, attn_k = true, attn_v = true, attn_qkv = true }

---@class Placed: Parameter, Share

---The model's parameters under llama.cpp's names. An adapter may have given a tied head weights of its own.
---@param job Job
---@param description Description
---@param shapes table<string, integer[]> of the tensors that are computed
---@return Placed[]
---@return boolean tied
local function place(job, description, shapes)
  local architecture, traits, list = description.architecture, description.traits, {}
  local function add(parameter, module)
    local shape = shapes[parameter.module .. parameter.suffix] or { parameter.rows, parameter.columns }
    local sized = { rows = shape[1] // (parameter.experts or 1), columns = shape[2] }
    local rows = sized.rows * (parameter.is_vector and sized.columns or 1)
    for _, share in ipairs(shares_of(architecture, traits, module or parameter.module, rows, shape[2])) do
      if parameter.suffix == ".bias" and not (architecture.biases or QKV[share.kind]) then
        description.refuse("a bias on " .. parameter.module)
      end
      list[#list + 1] = with(with(parameter, sized), share)
    end
  end
  for _, parameter in ipairs(description.traits.parameters) do
    add(parameter)
  end
  local is_untied = shapes[HEAD .. ".weight"] ~= nil
  local tied = job.model.tied and not is_untied and architecture.head ~= "separate"
  if not tied and architecture.head == "tied" then
    description.refuse "a head that differs from the embeddings"
  elseif not tied and job.model.tied then
    add(with(list[1], { module = is_untied and HEAD or list[1].module }), HEAD)
  end
  return list, tied
end

---A factor for q goes into the last weights that make it.
---@param description Description
---@param placed Placed
---@param has_head_norms boolean
---@return table changes for tensors.encode
local function changes_of(description, placed, has_head_norms)
  local traits, kind = description.traits, placed.kind
  local changes = { shift = traits.plus_one[placed.module] and 1, is_log_rate = kind == "ssm_a" }
  if kind == "attn_q_norm" or not has_head_norms and (kind == "attn_q" or kind == "attn_qkv") then
    changes.scale = description.query_scales[placed.layer]
    changes.scaled_rows = traits.heads * traits.head_size
  end
  return changes
end

---@param factors table<string, number[]>
---@return GgufTensor[]
local function rope_tensors(factors)
  local list = {}
  for index, name in ipairs(json.keys(factors)) do
    local values = factors[name]
    list[index] = { name = name .. ".weight", shape = { #values }, type = file.TYPES.F32 }
    list[index].write = function(put)
      put(string.pack("<" .. ("f"):rep(#values), table.unpack(values)))
    end
  end
  return list
end

---Embeddings and heads with trained rows are the largest tensors by far, and no sums go into them. So they
---are made in the checkpoint's own 16 bits, which halves an export's memory.
---@param job Job
---@param dtype string
---@return Graph
local function derive_for_tables(job, dtype)
  local config, adapters = job.model.config, {}
  for index, adapter in ipairs(job.adapters) do
    adapters[index] = with(adapter, { targets = {} })
  end
  local precision = dtype ~= "F32" and PRECISIONS[config:get "dtype" or config:get "torch_dtype" or ""]
  local device = with(job.device, { precision = precision or "fp32" })
  return merged.derive(with(job, { adapters = adapters, device = device }))
end

---@param placed Placed
---@return integer[]
local function shape_of(placed)
  if placed.is_vector then
    return { placed.row_count // placed.rows, placed.rows > 1 and placed.rows or nil }
  end
  return { placed.columns, placed.row_count, placed.experts }
end

---@param job Job
---@param session Session
---@param description Description
---@param dtype string
---@return GgufTensor[]
local function tensors_of(job, session, description, dtype)
  local graph, list, has_head_norms = merged.derive(job), rope_tensors(description.factors), false
  local shapes = tensors.merged(graph)
  local parameters, tied = place(job, description, shapes)
  for _, placed in ipairs(parameters) do
    has_head_norms = has_head_norms or placed.kind == "attn_q_norm"
  end
  for index, type in ipairs(types.choose(dtype, parameters, tied, description.traits)) do
    local placed = parameters[index]
    local name = placed.module .. placed.suffix
    local how = with(placed, changes_of(description, placed, has_head_norms))
    how.type = type
    local function write(_, stream)
      if placed.experts then
        merged.begin_stack(job, session, placed.module)
        for _ = 1, placed.experts do
          session:advance()
          problem.at(name, tensors.encode, session, nil, name, stream, how)
        end
      elseif shapes[name] then
        local is_table = placed.kind == "token_embd" or placed.kind == "output"
        merged.compute(job, session, is_table and derive_for_tables(job, dtype) or graph, name)
        problem.at(name, tensors.encode, session, nil, name, stream, how)
      else
        problem.at(name, tensors.encode, session, "model", placed.stored or name, stream, how)
      end
    end
    local theirs = placed.name .. (placed.name:find "%.scale$" and "" or placed.suffix)
    list[#list + 1] = { name = theirs, shape = shape_of(placed), type = type, write = write }
  end
  return list
end

---@class GgufExport
---@field dtype string one of types.FILE_TYPES
---@field destination string
---@field modelfile string its path
---@field is_raw fun(speech: Speech): boolean whether prompts are to go without the chat template

---@param job Job on the CPU, in fp32
---@param export GgufExport
return function(job, export)
  local architecture, speech, dtype = architectures.of(job), speeches.open(job), export.dtype
  local description = describe(job, architecture, traits_of(job.model), speech.context)
  local chat = not export.is_raw(speech) and speech.chat or nil
  if architecture.ollama_templates and (not chat or job.recipe.settings.model.chat_template) then
    local format = "Ollama puts its own template for %s in the place of the Modelfile's; llama.cpp does not"
    system.notify(format:format(architecture.name))
  end
  local session <close> = forward.open(job)
  local list = tensors_of(job, session, description, dtype)
  local metadata = vocabulary(job, speech, chat, architecture.tokenizer)
  local bos = metadata["tokenizer.ggml.add_bos_token"] and { metadata["tokenizer.ggml.bos_token_id"] }
  local text = modelfile(export.destination:match "[^/]*$", speech, chat, speech:text(bos or {}))
  metadata["general.architecture"], metadata["general.type"] = architecture.name, "model"
  metadata["general.file_type"] = types.FILE_TYPES[dtype]
  metadata["general.quantization_version"] = QUANTIZATION_VERSION
  metadata["general.description"] = cards.merged(job, dtype):match "# Merged.*"
  for key, value in pairs(description.keys) do
    metadata[architecture.name .. "." .. key] = value
  end
  drafts.publish(export.destination, function(path)
    file.write(path, metadata, list)
  end)
  drafts.publish(export.modelfile, function(path)
    files.write(path, text)
  end)
end
