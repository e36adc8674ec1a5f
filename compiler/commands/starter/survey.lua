-- What `qlc init` learns from the data: the settings that its first rows call for, and how long rows are.
local batches = require "data.batches"
local cells_of = require("data.cells").of
local chats = require "text.chat"
local columns = require "data.columns"
local data = require "data"
local dialects = require "data.dialects"
local inputs = require "data.inputs"
local json = require "native.json"
local labels = require "commands.starter.labels"
local lengths = require "data.lengths"
local rows = require "data.rows"
local score_head = require "adapters.score_head"
local unread = require "data.unread"
local vocabularies = require "text.vocabulary"
local with = require "host.with"

local survey = {}

---@class RowNeeds
---@field is_pair boolean
---@field is_prompt? boolean the rows have no answers
---@field is_judged? boolean each row's answer has a label, true or false
---@field has_margin? boolean as a reward model's pairs may
---@field labels? string a classifier's, as the recipe gives them
---@field guess? ColumnGuess for columns that are not the standard ones
---@field has_template boolean the model's own
---@field has_messages? boolean
---@field has_plain_prompt? boolean a string, which no template will wrap
---@field has_nulls? boolean in a column of `needed`
---@field needed string[] the columns of the rows' shape
---@field question? string the column to which `joined` are added
---@field joined string[] columns that hold more of the question
---@field ignored string[] columns that hold some other part of the task

---@param recipe Recipe
---@return table[] rows those of the first batch
---@return table fullest the first of them that has the most columns with a value
local function first_rows(recipe)
  local paths, found, fullest, most = inputs.locate(recipe).files, {}, nil, -1
  local batch = batches.of_rows(paths, function(number)
    return number
  end)()
  batches.map_rows(assert(batch), paths, function(row)
    local count = #json.keys(rows.drop_nulls(with(row, {})))
    if count > most then
      fullest, most = row, count
    end
    found[#found + 1] = row
    return ""
  end)
  return found, assert(fullest)
end

---@param row table
---@return boolean is_pair
---@return ColumnGuess? guess
local function guess_columns(row)
  local cells = assert(cells_of(row, {}))
  local shape, pair_guess = dialects.find_shape(cells, false), columns.guess_pair(row)
  if dialects.find_shape(cells, true) then
    local is_asked = cells:peek "prompt" or cells:peek "conversations" or cells:peek "instruction"
      or not cells:peek "chosen"
    return true, not is_asked and (columns.guess_prompt(row, cells:peek "chosen")
      or pair_guess and pair_guess.names.prompt and pair_guess) or nil
  elseif not shape then
    return pair_guess ~= nil, pair_guess or columns.guess(row)
  end
  local is_half = shape[1] == "text" and unread.find(cells, { text = cells:read "text" })[1]
  local guess = is_half and columns.guess(row)
  return false, guess and guess.names.completion and guess or nil
end

---@param needs RowNeeds it is added to
---@param cells Cells
---@param seen table<string, true> the columns of `joined` and `ignored`
local function learn_from(needs, cells, seen)
  local shape = dialects.find_shape(cells, needs.is_pair)
  local asks_apart = shape and needs.is_pair and needs.guess and needs.guess.names.prompt
  for index, column in ipairs(asks_apart and { "prompt", "chosen", "rejected" } or shape or {}) do
    needs.needed[index], needs.has_nulls = cells.names[column], needs.has_nulls or cells:peek(column) == nil
  end
  if (needs.labels or needs.is_judged) and shape and cells:has "label" then
    needs.needed[#shape + 1] = cells.names.label
    needs.has_nulls = cells:read "label" == nil or needs.has_nulls
  end
  local is_read, standard = pcall(dialects.standardize, cells, {
    wants_pair = needs.is_pair,
    has_template = function()
      return needs.has_template
    end,
  })
  if not is_read then -- it is reported when the rows are encoded
    return
  end
  local has_messages = type(standard.messages or standard.prompt) == "table"
    or type(standard.completion or standard.chosen) == "table"
  needs.has_messages = needs.has_messages or has_messages
  needs.has_plain_prompt = not has_messages and type(standard.prompt) == "string"
  for _, name in ipairs((unread.find(cells, standard))) do
    local question = unread.question_for(cells, name)
    if not seen[name] then
      seen[name], needs.question = true, question or needs.question
      table.insert(question and needs.joined or needs.ignored, name)
    end
  end
end

---@param recipe Recipe
---@param model Model
---@return RowNeeds
function survey.needs(recipe, model)
  local has_template = model.source:file "tokenizer.json" ~= nil
    and chats.find(recipe, model.source, vocabularies.open(model.source, model:text_settings())) ~= nil
  local sample, fullest = first_rows(recipe)
  local needs, seen = { has_template = has_template, needed = {}, joined = {}, ignored = {} }, {}
  needs.is_pair, needs.guess = guess_columns(fullest)
  local whole = assert(cells_of(fullest, {}))
  if whole:has "prompt" and not (needs.is_pair or needs.guess or dialects.find_shape(whole, false)) then
    needs.is_prompt, needs.needed = true, { whole.names.prompt }
    needs.has_plain_prompt = type(whole:read_spoken "prompt") == "string"
    needs.has_messages = not needs.has_plain_prompt
  end
  needs.has_margin = needs.is_pair and whole:peek "margin" ~= nil
  local is_labelled, text_guess, second = labels.guess(fullest)
  needs.is_prompt = not is_labelled and needs.is_prompt
  needs.labels = is_labelled and labels.setting(recipe, score_head.stored_labels(model)) or nil
  if needs.labels then
    needs.is_pair, needs.guess = false, text_guess
    if second then
      needs.question, needs.joined, seen[second] = "text", { second }, true
    end
  elseif not needs.is_pair and labels.are_verdicts(sample) then
    local is_answered, guess = labels.guess_answered(fullest)
    needs.is_judged, needs.guess = is_answered, is_answered and guess or needs.guess
  end
  for _, row in ipairs(sample) do
    local has_columns, cells = pcall(cells_of, row, { columns = needs.guess and needs.guess.names })
    if has_columns then
      learn_from(needs, assert(cells), seen)
    end
  end
  return needs
end

---@param recipe Recipe
---@param model Model
---@return integer rows that could be held out: none if they are all equal
---@return boolean are_texts which can be split
function survey.rows(recipe, model)
  local count, are_texts, differ, first, last_place = 0, true, false, nil, nil
  data.prepare(recipe, model.source, model:text_settings(), nil, function(example, origin)
    local ids = table.concat(example.ids, " ")
    first = first or ids
    count, last_place = count + (origin.place ~= last_place and 1 or 0), origin.place
    differ, are_texts = differ or ids ~= first, are_texts and lengths.is_text(batches.pack(example))
  end)
  return differ and count or 0, are_texts
end

return survey
