-- The builder's primitives for losses: log-probabilities, sums over examples, and metrics.
local CURVES = { log_sigmoid = 0, log_odds = 1, relu = 2, tanh = 3, exp = 4, half_square = 5 }

---@class Builder
local Builder = {}

---@param value number
---@param like Value
---@return Value
function Builder:constant(value, like)
  return self:emit("fill", { value = value }, like)
end

---@param name "log_sigmoid"|"log_odds"|"relu"|"tanh"|"exp" log_odds takes a log-probability
---@param x Value f32
---@return Value
function Builder:curve(name, x)
  return self:emit("curve", { x = x, ["function"] = assert(CURVES[name], name) }, x)
end

---@param x Value f32
---@return Value step 1 above zero, and 0 elsewhere
function Builder:is_positive(x)
  return self:emit("curve", { x = x, ["function"] = CURVES.relu, derivative = 1 }, x)
end

---@param x Value f32
---@return Value
function Builder:sigmoid(x)
  return self:scale(self:add(self:curve("tanh", self:scale(x, 0.5)), self:constant(1, x)), 0.5)
end

---It is the slope of x^2 / 2, and no gradient passes through a slope.
---@param x Value f32
---@return Value x as a constant
function Builder:detach(x)
  return self:emit("curve", { x = x, ["function"] = CURVES.half_square, derivative = 1 }, x)
end

---@param x Value a number for each example, or for each target of a loss that samples
---@return Value reference what it was before step 1, without dropout
function Builder:reference(x)
  return self.graph:reference(x)
end

---@class LogitTraits of each target's row of logits, for metrics; no gradient passes through them
---@field mean Value
---@field entropy Value
---@field hit Value 1 if the target has the highest logit, and otherwise 0

---@param logits Value
---@param picks Value a column for each row
---@param described? boolean
---@param cap? number
---@param temperature? number
---@return Value logprobs of those columns
---@return LogitTraits traits as from `logprobs`
function Builder:log_softmax(logits, picks, described, cap, temperature)
  local fields, traits = { logits = logits, tokens = picks, cap = cap, temperature = temperature }, {}
  for _, name in ipairs(described and { "mean", "entropy", "hit" } or { "hit" }) do
    traits[name] = self.graph:temporary("f32", picks.count, 1)
    fields[name] = traits[name]
  end
  return self:emit("logprob", fields, picks, { dtype = "f32" }), traits
end

---@private
---@param hidden Value
---@return Value rows the one that predicts each target
function Builder:at_targets(hidden)
  local gather = { table = hidden, indices = self.graph:feed "target_rows", ascending = 1 }
  return self:emit("gather_rows", gather, hidden, { count = "targets" })
end

---Each target's log-probability under the head.
---@param hidden Value
---@param head Value
---@param described? boolean
---@param temperature? number divides the logits
---@return Value logprobs
---@return LogitTraits traits only `hit` unless `described`, which reads the logits twice more
function Builder:logprobs(hidden, head, described, temperature)
  self:within(head.path or "lm_head")
  local logits = self:project(self:at_targets(hidden), head)
  local targets = self.graph:feed "target_tokens"
  local logprobs, traits = self:log_softmax(logits, targets, described, head.cap, temperature)
  self:within ""
  self.graph:open "loss"
  return logprobs, traits
end

---At each target, the divergence of a model's prediction from its teacher's. The heads share a region, and
---so run in the same chunks.
---@param student Predictor
---@param teacher Predictor
---@param beta number as the op takes it
---@return Value
function Builder:divergence(student, teacher, beta)
  self:within(teacher.head.path)
  local taught = self:at_targets(teacher.hidden)
  taught = teacher.head.scale and self:scale(taught, teacher.head.scale) or taught
  self:within "lm_head"
  local rows = self:at_targets(student.hidden)
  local fields = { beta = beta, cap = student.head.cap, reference_cap = teacher.head.cap }
  fields.logits = self:project(rows, student.head)
  self:within(teacher.head.path)
  fields.reference = self.graph:linear(taught, teacher.head, teacher.head.bias)
  self:within "lm_head"
  local divergence = self:emit("divergence", fields, rows, { dtype = "f32", columns = 1 })
  self:within ""
  self.graph:open "loss"
  return divergence
end

---A score head's outputs at each example's last token in a group. The head is so narrow that it can run on
---every token, and one matmul then serves all groups.
---@param hidden Value
---@param head Value
---@param ... integer groups
---@return Value ... f32, for each group
function Builder:scores(hidden, head, ...)
  self:within(head.path)
  local all, scores = self:project(hidden, head), {}
  self:within ""
  self.graph:open "loss"
  for index, group in ipairs { ... } do
    local gather = { table = all, indices = self.graph:feed("last_rows." .. group), ascending = 1 }
    local own = self:emit("gather_rows", gather, all, { count = "examples" })
    scores[index] = self:emit("copy", { x = own }, own, { dtype = "f32" })
  end
  return table.unpack(scores)
end

---For each example, the sum of a value over its targets in the segments of one group.
---@param x Value
---@param group integer
---@return Value
function Builder:group_sum(x, group)
  local examples, groups = self.graph:feed "target_examples", self.graph:feed "target_groups"
  local fields = { x = x, examples = examples, groups = groups, group = group }
  return self:emit("group_sum", fields, x, { count = "examples" })
end

---@param x Value one column
---@return Value
function Builder:sum(x)
  assert(x.columns == 1, "sum takes one column")
  return self:emit("sum", { x = x }, x, { count = "fixed" })
end

---A total over the whole step, whichever micro-batch this is.
---@param what "targets"|"examples"
---@return Value
function Builder:step_count(what)
  return self.graph:feed("step_" .. what)
end

---The same for the tokens in the segments of one group.
---@param group integer
---@return Value
function Builder:step_tokens(group)
  return self.graph:feed("step_tokens." .. group)
end

---A forward pass over the whole step finds it first, without dropout. No gradient passes through it.
---@param x Value a number for each example, which takes no step_mean itself
---@return Value mean over all the step's examples, once for each of this micro-batch's
function Builder:step_mean(x)
  local mean = self.graph:step_sum(self:div(self:sum(x), self:step_count "examples"))
  return self:emit("scale_columns", { x = self:constant(1, x), factors = mean }, x)
end

---@param field { name: string, dtype: string, count: string, columns: integer }
---@return Value values the examples' own
function Builder:field(field)
  return self.graph:feed("field." .. field.name, field.dtype, field.count, field.columns)
end

---A metric, summed over the step's micro-batches. Training minimises the one named "loss".
---@param name string
---@param value Value
---@param divisor? Value summed likewise; a step in which that gives 0 lacks the metric
function Builder:output(name, value, divisor)
  if name == "loss" and self.balance then
    local imbalance = self:imbalance()
    self.graph:output("router_loss", imbalance)
    value = self:add(value, self:scale(imbalance, self.router_loss))
  end
  self.graph:output(name, value, divisor)
end

return Builder
