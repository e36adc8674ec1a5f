-- Finds a loss. Each is a file of this folder, which declares the form of its examples and builds its graph.
local losses = {}

---@class LossSegment
---@field parent? integer the earlier segment that it continues, counted from 1; the root alone has none
---@field group integer by which `group_sum` and `step_tokens` pick it out

---@class LossField numbers that the data gives beside the tokens
---@field name string
---@field dtype "f32"|"i32"
---@field count "examples"|"tokens"|"targets" what it has a row for; a target's is stored with its token
---@field columns integer
---@field read fun(cell: any): number[]? from the column of its name, in which a number is its text
---@field expected string what `read` takes, for the message when it gives nil
---@field default? number[] for a row without that column
---@field of_pair? number[] its value for each answer of a pair, which then needs no such column
---@field names? string[] of its values, from 0

---@class Predictor
---@field hidden Value a model's last state, with a row for each token
---@field head Value

---@class LossInputs: Predictor
---@field teacher? Predictor if its settings name one
---@field fields table<string, Value>

---@class LossSampling answers that each step draws before it trains
---@field group integer to each prompt
---@field max_new_tokens integer
---@field temperature number
---@field share? number the chance that an example is answered anew, and not trained as stored; 1 unless given

---@class JudgedAnswer
---@field ids integer[]
---@field cut_off boolean
---@field rewards table<string, number?> by name

---@class Verdict an answer's value for each field of examples that `build` takes
---@field untrained? boolean none of its tokens is a target
---@field [string] number

---@class Loss
---@field judge? fun(answers: JudgedAnswer[], settings: table): Verdict[], table<string, number> and metrics
---@field segments LossSegment[] in depth-first order
---@field fields? LossField[]
---@field labels? string[] with these, the head has a score for each, and examples have no targets
---@field sampling? LossSampling
---@field build fun(g: Builder, inputs: LossInputs, settings: table) outputs "loss", and any other metrics

---A file gives a function of the settings if the form of its examples depends on them.
---@param settings { kind: string } the recipe's
---@return Loss
function losses.find(settings)
  local loss = require("losses." .. settings.kind)
  return type(loss) == "function" and loss(settings) or loss
end

return losses
