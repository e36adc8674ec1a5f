-- A first recipe for a model and some data. Each choice is made by loading the draft so far and looking.
local data_sets = require "data"
local files = require "native.files"
local globs = require "data.globs"
local jobs = require "job"
local models = require "models"
local names = require "hub.names"
local plans = require "plan"
local problem = require "host.problem"
local recipes = require "recipe"
local splits = require "data.splits"
local summaries = require "data.summary"
local survey = require "commands.starter.survey"
local text_of = require "commands.starter.text"

local starter = {}

local SAMPLE_ROWS = 2000
local LEAST_ROWS_TO_HOLD_OUT, HOLDOUT, MOST_HELD_OUT = 100, 0.05, 100
-- With the largest model that each holds comfortably in 4 bits.
local CARDS = { { "RTX 4090", 15e9 }, { "H100", 80e9 }, { "H200", math.huge } }

---@param path string as the command line has it
---@param folder string the recipe's
---@return string
local function as_seen_from(path, folder)
  return (path:find "^/" or folder == ".") and path or files.join(files.relative(".", folder), path)
end

---@param data string
---@return boolean
local function is_hub_data(data)
  local is_local = globs.expand(data)[1] or files.is_folder(files.folder(data)) or splits.data_extension(data)
  return not is_local and names.is_model_id(data)
end

---@param draft Draft gains its holdout, and a rule for the rows beyond the model's context if it has any
---@param load fun(...: string): Recipe the draft so far, with these settings
---@param model Model
local function choose_rows(draft, load, model)
  draft.empty_answers = "drop"
  local cutting = draft.needs.is_prompt and "drop" or "truncate"
  local sample = load("data.limit=" .. SAMPLE_ROWS, "data.overlong=" .. cutting)
  local rows, are_texts = survey.rows(sample, model)
  local is_large, overlong = rows >= SAMPLE_ROWS * 0.9, are_texts and cutting ~= "drop" and "split" or cutting
  draft.holdout = is_large and MOST_HELD_OUT or rows >= LEAST_ROWS_TO_HOLD_OUT and HOLDOUT or nil
  local summary = data_sets.prepare(load("data.overlong=" .. overlong), model.source, model:text_settings())
  local cut = summaries.cut_rows(summary)
  draft.empty_answers = summary.dropped.empty and "drop"
  draft.overlong = cut > 0 and overlong or nil
  draft.length_remark = summaries.counted(cut, "row") .. " would not fit in one example"
end

---@param model Model
---@return (string|false)[] cards in order of preference; false is this machine
local function candidate_cards(model)
  local folder, cards = model.source.folder, {}
  -- Compiling for this machine fetches the weights.
  if model.source.id or globs.expand(files.join(folder, "*.safetensors"))[1] then
    cards[1] = false
  end
  for _, card in ipairs(CARDS) do
    cards[#cards + 1] = model.parameters <= card[2] and card[1] or nil
  end
  return cards
end

---@param recipe Recipe
---@param model Model
---@return boolean
local function fits(recipe, model)
  local job = jobs.open(recipe, model)
  jobs.prepare_data(job)
  return plans.choose(job).fits
end

---@class StartRequest
---@field model string
---@field data string
---@field path string of the recipe; its folder exists
---@field split? string
---@field subset? string
---@field gpu? string

---@param request StartRequest
---@return string text a recipe that has been planned and fits
function starter.write(request)
  local folder, from_hub = files.folder(request.path), is_hub_data(request.data)
  local is_local_model = files.is_folder(request.model) or files.exists(request.model)
  ---@type Draft
  local draft = {
    model = is_local_model and as_seen_from(request.model, folder):gsub("^[^/.]", "./%0") or request.model,
    data = from_hub and request.data or as_seen_from(request.data, folder),
    is_hub_data = from_hub, split = request.split, subset = request.subset,
  }
  local function load(...)
    return recipes.load(request.path, { ... }, text_of(draft))
  end
  -- Any checkpoint opens under a score head, even one that has no other.
  draft.needs = survey.needs(load(), models.open(load "loss=reward_model {}"))
  local model = models.open(load()) -- with the head that the chosen loss takes
  local are_read, cause = xpcall(choose_rows, debug.traceback, draft, load, model)
  if not are_read then -- a refusal's line needs a recipe to be pasted into
    draft.empty_answers = nil
    ---@cast cause any
    local format = "%s\nNothing was written. The recipe so far:\n%s"
    error(problem.is(cause) and problem.new(format:format(cause, text_of(draft)), cause.status) or cause, 0)
  end
  for _, card in ipairs(request.gpu and { request.gpu } or candidate_cards(model)) do
    draft.gpu = card or nil
    local usable = card or pcall(jobs.open, load(), model) -- a large model is refused without a GPU
    if usable and fits(load(), model) then
      return text_of(draft)
    end
  end
  local format = "this job does not fit one %s; qlc explain shows what would, given this recipe:\n%s"
  error(problem.new(format:format(draft.gpu, text_of(draft)), problem.DOES_NOT_FIT))
end

return starter
