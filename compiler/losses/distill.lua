-- Distillation: the divergence from a teacher's predictions, as a mean over the step's trained tokens.

---@param g Builder
---@param inputs LossInputs
---@param settings { beta: number }
local function build(g, inputs, settings)
  local divergences = g:divergence(inputs, assert(inputs.teacher), settings.beta)
  g:output("loss", g:div(g:sum(divergences), g:step_count "targets"))
end

---@param settings { on_policy: number?, max_new_tokens: integer, temperature: number }
---@return Loss
return function(settings)
  local sampling = (settings.on_policy or 0) > 0 and {
    group = 1, share = settings.on_policy,
    max_new_tokens = settings.max_new_tokens, temperature = settings.temperature,
  }
  return { segments = { { group = 0 } }, sampling = sampling or nil, build = build }
end
