-- Cross-entropy: the sum over the step's trained tokens, divided by their count.

---@param g Builder
---@param logprobs Value
return function(g, logprobs)
  local total = g:sum(g:group_sum(logprobs, 0))
  g:output("loss", g:scale(g:div(total, g:step_count "targets"), -1))
end
