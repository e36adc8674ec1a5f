-- The primitives that models are written in. Each call adds to a forward graph and gives a value.
local with = require "host.with"

local builder = {}

local MAX_LAYERS, MAX_OPS = 1024, 1 << 16
local SIGNIFICANT_BITS = { f32 = 24, f16 = 11, bf16 = 8 }
local WIDE_HEADROOM = 16
local ACTIVATIONS = { silu = 0, gelu_tanh = 1, sigmoid = 2 }

---@class Linear
---@field module string
---@field inputs integer
---@field outputs integer
---@field transposed? boolean files hold its weight as inputs by outputs
---@field experts? integer of a stack; `outputs` is each one's
---@field router? boolean it chooses experts
---@field parameter? string its path in PEFT's target_parameters, if transformers has no linear module for it
---@field stored? string[] the tensors that files hold its weight as, if not under its own name
---@field has_namesakes? boolean modules that we leave out may have its last name

---@class Rename
---@field stored string how tensors' names may start in the files
---@field module string what that stands for

---@class Builder
---@field private graph Graph
---@field private compute string the type of the arithmetic
---@field private random_std? number
---@field private layer? integer
---@field linears Linear[] every one but the head, in the model's order
---@field embeddings Value
---@field private looked_up table<integer, true> the tables that `embed` reads, by buffer
---@field plain_norms Replaceable[] those that only multiply each column by a weight
---@field parameters integer
---@field layer_count integer
---@field max_length? integer
---@field long_above? integer the length beyond which an example's positions rotate otherwise
---@field teaches? boolean its model is never trained, and so has no dropout and no metrics
---@field recurs? boolean some layers carry a state along the tokens
---@field renames Rename[]
---@field names table<string, boolean> of the tensors so far
---@field stored_names fun(): table<string, true> of the checkpoint's tensors, as far as they are known
---@field router_loss number the weight of the routers' imbalance in the loss
---@field balance? Balance
---@field private emitted integer
---@field private has_namesakes? boolean
local Builder = setmetatable({}, { __index = require "graph.expert_primitives" })
Builder.__index = Builder

---@param graph Graph
---@param random_std? number make seeded weights of this deviation, and load none
---@return Builder
function builder.new(graph, random_std)
  local fields = { graph = graph, random_std = random_std, linears = {}, parameters = 0, layer_count = 0 }
  fields.renames, fields.names, fields.looked_up, fields.emitted = {}, {}, {}, 0
  fields.plain_norms, fields.compute, fields.router_loss = {}, graph:compute(), 0
  return setmetatable(fields, Builder)
end

---Emits an op whose `out` is shaped like `like`, but for what `shape` changes.
---@private
---@param op string
---@param fields table
---@param like Value
---@param shape? { dtype?: string, count?: string, columns?: integer }
---@return Value
function Builder:emit(op, fields, like, shape)
  self.emitted = self.emitted + 1
  assert(self.emitted <= MAX_OPS, "the model has too many ops")
  shape = setmetatable(shape or {}, { __index = like })
  fields.out = self.graph:temporary(shape.dtype, shape.count, shape.columns)
  self.graph:emit(op, fields)
  return fields.out
end

---Names what the next ops serve, for listings and profiles.
---@param module string
function Builder:within(module)
  self.graph:enter(module)
end

---Runs `body` for each layer, numbered from 0, passing each result on.
---@param count integer
---@param x Value
---@param body fun(x: Value, layer: integer): Value
---@return Value
function Builder:layers(count, x, body)
  assert(not self.layer and self.layer_count == 0, "a model has one run of layers")
  assert(math.type(count) == "integer" and count <= MAX_LAYERS, "expected 1 to " .. MAX_LAYERS .. " layers")
  for layer = 0, count - 1 do
    self.layer = layer
    self.graph:open "layer"
    x = body(x, layer)
  end
  self.layer, self.layer_count = nil, count
  self.graph:open "output"
  return x
end

---Lets the files start tensors' names otherwise than the modules' paths do.
---@param stored string
---@param module string
function Builder:stored_as(stored, module)
  assert(type(stored) == "string" and type(module) == "string", "stored_as takes two prefixes")
  table.insert(self.renames, { stored = stored, module = module })
end

---Says that transformers' model has more parts, such as a vision tower, which adapters must leave alone.
function Builder:part_of_more()
  self.has_namesakes = true
end

---A random tensor is bell-shaped, unless it has a `constant` to start from. No checkpoint has one with `std`.
---@private
---@param name string
---@param role Role
---@param rows integer
---@param columns integer
---@param options { constant?: number, std?: number, transposed?: boolean, dtype?: string }
---@return Value
function Builder:tensor(name, role, rows, columns, options)
  assert(not self.names[name], ("the model already has %s"):format(name))
  self.names[name] = true
  local origin = options.std and "new" or self.random_std and (options.constant and "constant" or "normal")
    or options.transposed and "transposed" or "files"
  local number = options.std or options.constant or self.random_std
  local tensor = self.graph:parameter(name, role, rows, columns, origin, number, options.dtype)
  self.parameters = self.parameters + rows * columns
  return tensor
end

---@private
---@param module string
---@param role Role
---@param rows integer
---@param columns integer
---@param options? { constant?: number, std?: number, transposed?: boolean, stored?: string }
---@return Value
function Builder:module_weight(module, role, rows, columns, options)
  self:within(module)
  local weight = self:tensor(module .. ".weight", role, rows, columns, options or {})
  weight.module = module
  if options and options.stored then
    self:stored_in(weight, { options.stored })
  end
  return weight
end

---A frozen table with a row for each token of the vocabulary: embeddings, or a head.
---@param module string
---@param rows integer
---@param columns integer
---@param options? { constant?: number, transposed?: boolean }
---@return Value
function Builder:weight(module, rows, columns, options)
  return self:module_weight(module, "embedding", rows, columns, options)
end

---The module's bias, once for each row of a count.
---@private
---@param module string
---@param count string
---@param columns integer
---@return Value
function Builder:bias(module, count, columns)
  local bias = self:tensor(module .. ".bias", "bias", 1, columns, { constant = 0 })
  bias.count, bias.repeated = count, true
  return bias
end

---The type of a value that may be `wide`: one that could pass fp16's range, such as a residual stream.
---@private
---@param options? { wide?: boolean }
---@return string
function Builder:type_for(options)
  return options and options.wide and self.compute == "f16" and "f32" or self.compute
end

---Of several tables, the first is the one that adapters mean by the embeddings.
---@param embeddings Value
---@param factor? number as in transformers, it is first rounded to the compute type
---@param options? { wide?: boolean }
---@return Value
function Builder:embed(embeddings, factor, options)
  if not self.embeddings then
    self.embeddings = embeddings
    self.graph:embeddings(embeddings)
  end
  self.looked_up[embeddings.buffer] = true
  self:within(embeddings.module)
  local fields = { table = embeddings, indices = self.graph:feed "tokens" }
  local x = self:emit("gather_rows", fields, embeddings, { count = "tokens" })
  if self:type_for(options) ~= x.dtype then
    x = self:emit("copy", { x = x }, x, { dtype = self:type_for(options) })
  end
  if not factor then
    return x
  end
  local step = 2 ^ (math.floor(math.log(factor, 2)) + 1 - SIGNIFICANT_BITS[self.compute])
  return self:scale(x, math.floor(factor / step + 0.5) * step)
end

---A learned row for each token's position. No example may be longer than there are rows.
---@param module string
---@param count integer
---@param columns integer
---@return Value
function Builder:embed_positions(module, count, columns)
  local rows, positions = self:module_weight(module, "other", count, columns), self.graph:feed "positions"
  self.max_length = rows.rows
  return self:emit("gather_rows", { table = rows, indices = positions }, rows, { count = "tokens" })
end

---Gives a head's weight the bias of `lm_head`, a factor for its input, or a soft cap on its logits.
---@param weight Value
---@param options { bias?: boolean, scale?: number, cap?: number }
---@return Value
function Builder:head(weight, options)
  self:within "lm_head"
  local bias = options.bias and self:bias("lm_head", "targets", weight.rows) or nil
  local head = { bias = bias, scale = options.scale, cap = options.cap }
  for key, field in pairs(weight) do
    head[key] = head[key] or field
  end
  return head
end

---Puts transformers' `score`, with a row for each label, in the place of the model's head.
---@param head Value
---@param labels integer
---@param std? number of a new one; without it the checkpoint's is taken
---@return Value
function Builder:score_head(head, labels, std)
  for _, unused in pairs { head.bias, not self.looked_up[head.buffer] and head or nil } do
    self.graph:discard(unused)
    self.parameters = self.parameters - (unused.repeated and 1 or unused.rows) * unused.columns
  end
  return with(self:module_weight("score", "head", labels, head.columns, { std = std }), { path = "score" })
end

---Opens the head's region, which ends with the op that reads these logits.
---@private
---@param x Value
---@param head Value
---@return Value logits
function Builder:project(x, head)
  x = head.scale and self:scale(x, head.scale) or x
  self.graph:open "head"
  return self.graph:linear(x, head, head.bias)
end

---A layer that can be quantized and adapted. A wide input passes through it divided by WIDE_HEADROOM.
---@param module string
---@param x Value
---@param outputs integer
---@param options? { bias?: boolean, transposed?: boolean, stored?: string, router?: "module"|"parameter" }
---@return Value
function Builder:linear(module, x, outputs, options)
  options = options or {}
  local storage = { transposed = options.transposed, stored = options.stored }
  local weight = self:module_weight(module, "linear", outputs, x.columns, storage)
  local is_wide = x.dtype ~= self.compute
  assert(not (is_wide and options.bias), "a linear layer with a bias takes no wide input")
  if is_wide then
    x = self:emit("copy", { x = self:scale(x, 1 / WIDE_HEADROOM) }, x, { dtype = self.compute })
  end
  local y = self.graph:linear(x, weight, options.bias and self:bias(module, x.count, outputs) or nil)
  y = is_wide and self:scale(y, WIDE_HEADROOM) or y
  table.insert(self.linears, {
    module = module, inputs = x.columns, outputs = y.columns,
    transposed = options.transposed and true or nil, has_namesakes = self.has_namesakes,
    parameter = options.router == "parameter" and module .. ".weight" or nil,
    router = options.router and true, stored = options.stored and { options.stored },
  })
  return y
end

---Consecutive columns of `x`, a value for each width. Nothing is copied.
---@param x Value
---@param ... integer
---@return Value ...
function Builder.split(_, x, ...)
  local parts, first = {}, 0
  for index, width in ipairs { ... } do
    assert(math.type(width) == "integer" and width > 0, "a part's width must be a positive integer")
    assert(width <= x.columns - first, ("the parts are wider than the value's %d columns"):format(x.columns))
    parts[index] = with(x, { first_column = (x.first_column or 0) + first, columns = width })
    first = first + width
  end
  return table.unpack(parts)
end

---@class NormOptions
---@field plus_one? boolean
---@field head_size? integer
---@field wide? boolean
---@field weight? false
---@field stored? string its weight's name in the files, if not the module's

---@param module string
---@param x Value
---@param eps number
---@param options? NormOptions
---@return Value
function Builder:rmsnorm(module, x, eps, options)
  options = options or {}
  local plus_one, columns = options.plus_one and 1 or 0, options.head_size or x.columns
  self:within(module)
  local weight = options.weight == false
    and self.graph:parameter(module .. ".ones", "other", 1, columns, "constant", 1 - plus_one)
    or self:module_weight(module, "norm", 1, columns, { constant = 1 - plus_one, stored = options.stored })
  if plus_one == 0 and columns == x.columns and options.weight ~= false and not options.stored then
    table.insert(self.plain_norms, { module = module, rows = 1, columns = columns })
  end
  local fields = { x = x, weight = weight, eps = eps, plus_one = plus_one }
  return self:emit("rmsnorm", fields, x, { dtype = self:type_for(options) })
end

---@param module string
---@param x Value
---@param eps number
---@param options? { bias?: boolean }
---@return Value
function Builder:layernorm(module, x, eps, options)
  local weight = self:module_weight(module, "norm", 1, x.columns, { constant = 1 })
  local bias = (options or {}).bias ~= false and self:bias(module, x.count, x.columns) or nil
  return self:emit("rmsnorm", { x = x, weight = weight, shift = bias, eps = eps, centered = 1 }, x)
end

---@param module string seeds the mask
---@param x Value
---@param rate? number
---@return Value
function Builder:dropout(module, x, rate)
  if (rate or 0) == 0 or self.teaches then
    return x
  end
  self:within(module)
  local keys, site = self.graph:feed "dropout_keys", self.graph:seed_for(module)
  return self:emit("dropout", { x = x, keys = keys, rate = rate, site = site }, x)
end

---@param name "silu"|"gelu_tanh"|"sigmoid"
---@param x Value
---@return Value
function Builder:activation(name, x)
  assert(ACTIVATIONS[name], ('the activation %s is not "silu", "gelu_tanh" or "sigmoid"'):format(name))
  return self:emit("activation", { x = x, ["function"] = ACTIVATIONS[name] }, x)
end

---@param a Value
---@param b Value
---@return Value
function Builder:add(a, b)
  return self:emit("add", { a = a, b = b }, a)
end

---@param a Value
---@param b Value
---@return Value
function Builder:mul(a, b)
  return self:emit("mul", { a = a, b = b }, a)
end

---@param a Value
---@param b Value
---@return Value
function Builder:div(a, b)
  return self:emit("div", { a = a, b = b }, a)
end

---@param x Value
---@param factor number
---@return Value
function Builder:scale(x, factor)
  return self:emit("scale", { x = x, factor = factor }, x)
end

---Multiplies by a number that the checkpoint holds.
---@param name string its tensor's
---@param x Value
---@return Value
function Builder:scale_by(name, x)
  local factor = self:tensor(name, "other", 1, 1, { constant = 1, dtype = "f32" })
  self.parameters = self.parameters - 1 -- transformers counts no buffers
  return self:emit("scale_rows", { x = x, factors = with(factor, { count = x.count, repeated = true }) }, x)
end

---@param a Value
---@param b Value
---@return Value
function Builder:sub(a, b)
  return self:add(a, self:scale(b, -1))
end

return builder
