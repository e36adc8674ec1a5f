-- Distillation: the divergence from a teacher's predictions, as a mean over the step's trained tokens.

---@param g Builder
---@param inputs LossInputs
---@param settings { beta: number }
local function build(g, inputs, settings)
  local divergences = g:divergence(inputs, assert(inputs.teacher), settings.beta)
  g:output("loss", g:div(g:sum(divergences), g:step_count "targets"))
end

---@type Loss
return { segments = { { group = 0 } }, build = build }
