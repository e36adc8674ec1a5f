-- Cross-entropy: the sum over the step's trained tokens, divided by their count. DFT weighs each token by its
-- probability, through which no gradient passes.

---@param g Builder
---@param x Value a row for each target
---@return Value share of the mean over the step's targets
local function mean(g, x)
  return g:div(g:sum(g:group_sum(x, 0)), g:step_count "targets")
end

---@param g Builder
---@param inputs LossInputs
---@param settings { variant: "nll"|"dft"|nil }
local function build(g, inputs, settings)
  local logprobs, traits = g:logprobs(inputs.hidden, inputs.head)
  local terms = settings.variant == "dft" and g:mul(logprobs, g:curve("exp", g:detach(logprobs))) or logprobs
  g:output("loss", g:scale(mean(g, terms), -1))
  g:output("mean_token_accuracy", mean(g, traits.hit))
  if settings.variant == "dft" then -- its own loss also falls as a model gets worse
    g:output("nll_loss", g:scale(mean(g, logprobs), -1))
  end
end

---@type Loss
return { segments = { { group = 0 } }, build = build }
