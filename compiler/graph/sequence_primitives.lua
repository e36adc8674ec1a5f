-- The builder's primitives that know where a token stands among the others: RoPE, attention and recurrences.
---@class Builder
local Builder = setmetatable({}, { __index = require "graph.loss_primitives" })

local UNIT_EPS = 1e-6

---Rounds as the kernels will, so that the plan's bytes do not depend on the C library's pow.
---@param number number
---@return number
local function as_fp32(number)
  return (string.unpack("f", string.pack("f", number)))
end

---The angles of every token's position, for `rope`.
---@param module string
---@param rope Rope
---@return Value
function Builder:rope_table(module, rope)
  self:within(module)
  local fields = { positions = self.graph:feed "positions", frequencies = {} }
  for _, list in ipairs { rope.frequencies, rope.long_frequencies } do
    for _, frequency in ipairs(list) do
      table.insert(fields.frequencies, as_fp32(frequency))
    end
  end
  fields.scale, self.long_above = as_fp32(rope.scale or 1), rope.long_above or self.long_above
  fields.lengths, fields.long_above = rope.long_frequencies and self.graph:feed "lengths", rope.long_above
  if rope.growth then
    fields.growth, fields.growth_period = as_fp32(rope.growth.rate), rope.growth.period
  end
  fields.table = self.graph:temporary("f32", "tokens", 2 * #rope.frequencies)
  self.graph:emit("rope_table", fields)
  return fields.table
end

---@param x Value
---@param angles Value
---@param head_size integer
---@return Value
function Builder:rope(x, angles, head_size)
  return self:emit("rope", { x = x, table = angles, head_size = head_size }, x)
end

---@class AttentionOptions
---@field head_size integer
---@field scale? number of the scores; 1 / sqrt(head_size) by default
---@field window? integer how many of the latest tokens each one sees, itself included
---@field cap? number scores become cap * tanh(score / cap)
---@field dropout? number the rate at which probabilities are dropped; each layer draws its own mask
---@field sinks? string a tensor with a score for each head, which joins every softmax and has no value

---Causal, within each example.
---@param q Value
---@param k Value
---@param v Value
---@param options AttentionOptions
---@return Value
function Builder:attention(q, k, v, options)
  local drops = (options.dropout or 0) > 0 and not self.teaches or nil
  local segments = self.graph:feed "segments"
  local lse = self.graph:temporary("f32", q.count, q.columns // options.head_size)
  local attended = self:emit("attention", {
    q = q, k = k, v = v, segments = segments, lse = lse,
    head_size = options.head_size,
    scale = options.scale or options.head_size ^ -0.5,
    window = options.window,
    cap = options.cap,
    keys = drops and self.graph:feed "dropout_keys",
    rate = drops and options.dropout,
    site = drops and self.graph:seed_for(("layer %s/attention"):format(self.layer)),
  }, q)
  return options.sinks and self:emit("add_sinks", {
    x = attended, lse = lse, total_lse = self.graph:temporary("f32", q.count, lse.columns),
    sinks = self:tensor(options.sinks, "other", 1, lse.columns, { constant = 0, dtype = "f32" }),
  }, q) or attended
end

---The two halves of each run of 2 * head_size columns, as of a projection that gives each head a gate.
---@param x Value
---@param head_size integer
---@return Value first
---@return Value second
function Builder:split_heads(x, head_size)
  local function half()
    return self.graph:temporary(x.dtype, x.count, x.columns // 2)
  end
  local fields = { x = x, first = half(), second = half(), head_size = head_size }
  self.graph:emit("split_heads", fields)
  return fields.first, fields.second
end

---Causal, within each example, and of each column by itself.
---@param module string
---@param x Value
---@param taps integer
---@param options? { silu?: boolean }
---@return Value
function Builder:convolution(module, x, taps, options)
  local weight, silu = self:module_weight(module, "other", x.columns, taps), (options or {}).silu and 1 or 0
  local fields = { x = x, weight = weight, segments = self.graph:feed "segments", silu = silu }
  self.recurs = true
  return self:emit("convolution", fields, x)
end

---The gated delta rule, within each example. The module's tensors are A_log and dt_bias.
---@param module string
---@param qkv Value
---@param a Value for the decays, with a column for each value head
---@param b Value likewise, for beta
---@param options { key_size: integer, value_size: integer }
---@return Value
function Builder:delta_rule(module, qkv, a, b, options)
  self:within(module)
  local function by_head(name, constant)
    return self:tensor(module .. name, "other", 1, a.columns, { constant = constant, dtype = "f32" })
  end
  self.recurs = true
  return self:emit("delta_rule", {
    qkv = qkv, a = a, b = b, log_rates = by_head(".A_log", 0), biases = by_head(".dt_bias", -4),
    segments = self.graph:feed "segments",
    key_size = options.key_size, scale = as_fp32(options.key_size ^ -0.5), eps = UNIT_EPS,
  }, qkv, { columns = a.columns * options.value_size })
end

return Builder
