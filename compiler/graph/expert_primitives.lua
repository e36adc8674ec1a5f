-- The builder's primitives for mixtures of experts: routing, and the experts' gated MLPs.
local with = require "host.with"

---@class Builder
local Builder = setmetatable({}, { __index = require "graph.sequence_primitives" })

local FUNCTIONS = { silu = 0, gelu_tanh = 1 }

---@class Routing
---@field weights Value of every expert for each token; 0 unless it is chosen
---@field offsets Value
---@field sources Value
---@field places Value

---Whether the checkpoint has the tensor. Without its files, nothing is known to be there.
---@param name string in which `*` stands for expert 0
---@return boolean
function Builder:holds(name)
  return self.stored_names()[name:gsub("%*", "0")] ~= nil
end

---Says which tensors the files hold a weight as.
---@private
---@param weight Value
---@param names string[]
---@param experts? integer
function Builder:stored_in(weight, names, experts)
  self.graph:stored_in(weight, experts, table.unpack(names))
  for _, name in ipairs(names) do
    self.names[name] = true
  end
end

---Over the routers so far, the sums of each token's softmax and of its choices, which count 1 in all.
---@alias Balance { probabilities: Value, choices: Value, routers: integer, chosen: integer }

---@private
---@param logits Value
---@param choices Value
function Builder:add_to_balance(logits, choices)
  local function softmax(fields)
    fields.weights = self.graph:temporary("f32", "tokens", logits.columns)
    self.graph:emit("route", fields)
    return fields.weights
  end
  local own, earlier = { probabilities = softmax { logits = logits } }, self.balance
  own.choices = softmax { logits = self:constant(0, logits), choices = choices, normalize = 1 }
  assert(not earlier or earlier.chosen == choices.columns, "router_loss needs routers that choose as many")
  self.balance = {
    probabilities = earlier and self:add(earlier.probabilities, own.probabilities) or own.probabilities,
    choices = earlier and self:add(earlier.choices, own.choices) or own.choices,
    routers = (earlier and earlier.routers or 0) + 1, chosen = choices.columns,
  }
end

---Each example's E * sum(f * P), where f is an expert's choices a token and P its mean probability, both over
---all routers. A token counts once for each of the example's paths through it.
---@return Value share of the mean over the step's examples
function Builder:imbalance()
  local balance, paths = assert(self.balance), self.graph:feed "token_paths"
  local function by_example(x)
    local fields = { x = x, indices = self.graph:feed "token_examples" }
    return self:emit("scatter_rows", fields, x, { count = "examples" })
  end
  local function total(x)
    return by_example(self:emit("scale_rows", { x = x, factors = paths }, x))
  end
  local terms, tokens = self:mul(total(balance.probabilities), total(balance.choices)), by_example(paths)
  local ones = self.graph:parameter("router_loss.ones", "other", terms.columns, 1, "constant", 1, "f32")
  local alpha = terms.columns * balance.chosen / balance.routers ^ 2
  local sums = self:emit("matmul", { a = terms, b = ones, alpha = alpha }, tokens)
  return self:div(self:sum(self:div(sums, self:mul(tokens, tokens))), self:step_count "examples")
end

---Sends each token to the experts with its largest logits. No token is dropped.
---@param logits Value
---@param chosen integer
---@param options? { normalize?: boolean, factors?: string } `factors` names a tensor with one for each expert
---@return Routing
function Builder:route(logits, chosen, options)
  options = options or {}
  assert(math.type(chosen) == "integer" and chosen >= 1 and chosen <= logits.columns,
    ("a token can choose from 1 to %d experts"):format(logits.columns))
  local graph, routed = self.graph, "tokens*" .. chosen
  graph:count(routed, "tokens", chosen)
  local sort = {
    logits = logits, choices = graph:temporary("i32", "tokens", chosen),
    offsets = graph:temporary("i32", "fixed", logits.columns + 1),
    busiest = graph:temporary("f32", "fixed", 1),
    sources = graph:temporary("i32", routed, 2), places = graph:temporary("i32", "tokens", chosen),
  }
  graph:emit("choose_experts", sort)
  if not self.teaches then
    local ones = self:emit("fill", { value = 1 }, sort.sources, { dtype = "f32", columns = 1 })
    self:output("busiest_expert", sort.busiest, self:sum(ones))
  end
  if self.router_loss > 0 then
    self:add_to_balance(logits, sort.choices)
  end
  local weights = graph:temporary("f32", "tokens", logits.columns)
  graph:emit("route", {
    logits = logits, choices = sort.choices, weights = weights, normalize = options.normalize and 1 or 0,
    factors = options.factors
      and self:tensor(options.factors, "other", 1, logits.columns, { constant = 1, dtype = "f32" }),
  })
  return { weights = weights, offsets = sort.offsets, sources = sort.sources, places = sort.places }
end

---@class ExpertsOptions
---@field activation? "silu"|"gelu_tanh"
---@field clamp? { limit: number, sharpness: number } gpt-oss's gate, in the activation's place
---@field bias? boolean
---@field transposed? boolean files hold each expert's matrix as inputs by outputs
---@field stored? { gate_up_proj: string[], down_proj: string[] } tensors; `*` stands for the expert's number

---@private
---@param module string
---@param x Value routed rows
---@param outputs integer
---@param routing Routing
---@param options ExpertsOptions
---@param bias? Value
---@return Value
function Builder:stack(module, x, outputs, routing, options, bias)
  local experts, transposed = routing.weights.columns, options.transposed or nil
  local stored = (options.stored or {})[module:match "[^.]*$"] or { module }
  local origin = { transposed = transposed }
  local weight = self:module_weight(module, "linear", experts * outputs, x.columns, origin)
  self:stored_in(weight, stored, experts)
  table.insert(self.linears, {
    module = module, inputs = x.columns, outputs = outputs, experts = experts, parameter = module,
    stored = stored, transposed = transposed, has_namesakes = self.has_namesakes,
  })
  return self.graph:linear(x, weight, bias, routing.offsets)
end

---The weighted sum of each token's experts, whose stacks are the module's gate_up_proj and down_proj. The
---weights multiply down_proj's input, so that its wider result need not be saved for their gradient.
---@param module string
---@param x Value
---@param inner integer
---@param routing Routing
---@param options ExpertsOptions
---@return Value
function Builder:experts(module, x, inner, routing, options)
  assert(options.clamp or FUNCTIONS[options.activation], 'the activation of experts is "silu" or "gelu_tanh"')
  local function biases(name, columns)
    local rows = routing.weights.columns
    return options.bias and self:tensor(module .. name, "bias", rows, columns, { constant = 0 }) or nil
  end
  self:within(module)
  local tokens = with(routing.sources, { first_column = 0, columns = 1 })
  local rows = self:emit("gather_rows", { table = x, indices = tokens }, x, { count = tokens.count })
  local both = self:stack(module .. ".gate_up_proj", rows, 2 * inner, routing, options,
    biases(".gate_up_proj_bias", 2 * inner))
  self:within(module)
  local gate = { x = both, weights = routing.weights, sources = routing.sources }
  gate = with(gate, options.clamp or { ["function"] = FUNCTIONS[options.activation] })
  local gated = self:emit("expert_gate", gate, both, { columns = inner })
  rows = self:stack(module .. ".down_proj", gated, x.columns, routing, options)
  self:within(module)
  local shift = options.bias and self:emit("matmul", {
    a = self:emit("copy", { x = routing.weights }, routing.weights, { dtype = x.dtype }),
    b = biases(".down_proj_bias", x.columns), alpha = 1,
  }, x)
  return self:emit("combine", { x = rows, places = routing.places, addend = shift or nil }, x)
end

---Multiplies each row by the sigmoid of its one gate.
---@param module string
---@param x Value
---@param gate Value one column
---@return Value
function Builder:gate_rows(module, x, gate)
  self:within(module)
  local ones = self.graph:parameter(module .. ".ones", "other", 1, x.columns, "constant", 1)
  return self:mul(self:activation("sigmoid", self:emit("matmul", { a = gate, b = ones, alpha = 1 }, x)), x)
end

return Builder
