-- Which rows a recipe uses. A first pass reads every row, so that a broken one or a lost column is found
-- before any is tokenized; the rows are then shuffled, limited and held out by number.
local batches = require "data.batches"
local cells_of = require("data.cells").of
local dialects = require "data.dialects"
local fields = require "data.fields"
local holdout = require "data.holdout"
local json = require "native.json"
local preference_pairs = require "data.pairs"
local problem = require "host.problem"
local prompts = require "data.prompts"
local tokens = require "native.tokens"
local unpaired = require "data.unpaired"
local unread = require "data.unread"
local workers = require "data.workers"

local selection = {}

local MOST_UNREAD = 20 -- names that are listed
local MARK = "<c1i8" -- t, e or - for training, evaluation or skipped; then the key for a holdout

---@class Chosen
---@field train integer rows, at the first positions
---@field eval integer rows, at the positions after those
---@field skipped integer rows for which `format` gave nil
---@field unread string[] columns
---@field has_system? boolean some row has that column

---@class Scan
---@field t integer[] the numbers of the training rows that `format` keeps
---@field e integer[] likewise, in the evaluation files
---@field keys integer[] by number, for a holdout: of what is read, so an id does not tell copies apart
---@field rows integer
---@field unread string[]
---@field has_system? boolean

---@param list string[] the first distinct names
---@param names string[]
local function add_names(list, names)
  for _, name in ipairs(#list < MOST_UNREAD and names or {}) do
    local position = 1
    while list[position] and list[position] ~= name do
      position = position + 1
    end
    list[position] = position <= MOST_UNREAD and name or nil
  end
end

local function always()
  return true
end

---@param recipe Recipe
---@param inputs Inputs
---@return fun(batch: string): string scan_batch which gives JSON for what it found, and then a MARK a row
local function batch_scanner(recipe, inputs)
  local settings = recipe.settings.data
  local reading = { wants_pair = preference_pairs.wanted_by(recipe.settings.loss), has_template = always }
  reading.takes_answers = unpaired.wanted_by(recipe.settings.loss)
  reading.wants_prompt = prompts.wanted_by(recipe.settings.loss)
  local declared = fields.of(recipe.settings.loss)
  return function(batch)
    local found, judged, settled = { unread = {} }, nil, nil
    local marks = batches.map_rows(batch, inputs.files, function(row, origin)
      local cells = cells_of(row, settings)
      if not cells then
        return MARK:pack("-", 0)
      end
      local letter = origin.file <= inputs.train_files and "t" or "e"
      if cells.names == settled and settings.holdout == 0 then
        return MARK:pack(letter, 0)
      end
      -- A row without a shape is refused when it is encoded, and so only if it is used.
      local has_shape, standard, shape = pcall(dialects.standardize, cells, reading)
      if has_shape and cells.names ~= settled then
        fields.read(declared, cells, standard)
        -- Rewards see every column.
        add_names(found.unread, reading.wants_prompt and {} or unread.check(cells, standard))
        found.has_system = found.has_system or standard.prompt and cells:has "system" or nil
        local is_settled = cells.names ~= judged and unread.is_settled(cells, shape, found.unread)
        judged, settled = cells.names, is_settled and cells.names or nil
      end
      local key = has_shape and settings.holdout > 0 and json.fingerprint(standard) or origin.position
      return MARK:pack(letter, key)
    end)
    return ("<s4"):pack(json.encode(found)) .. marks
  end
end

---@param recipe Recipe
---@param inputs Inputs
---@param is_pure fun(): boolean
---@return Scan
local function scan(recipe, inputs, is_pure)
  local all = { t = {}, e = {}, keys = {}, rows = 0, unread = {} }
  local function take(result)
    local text, offset = ("<s4"):unpack(result)
    local found = json.decode(text)
    add_names(all.unread, found.unread)
    all.has_system = all.has_system or found.has_system
    while offset <= #result do
      local letter, key
      letter, key, offset = MARK:unpack(result, offset)
      all.rows = all.rows + 1
      all.keys[all.rows] = recipe.settings.data.holdout > 0 and key or nil
      if letter ~= "-" then
        table.insert(letter == "t" and all.t or all.e, all.rows)
      end
    end
  end
  local function every_row(number)
    return number
  end
  workers.map(batches.of_rows(inputs.files, every_row), batch_scanner(recipe, inputs), take, is_pure)
  return all
end

---@param recipe Recipe
---@param used integer[] the numbers of the rows, in order
---@param keys integer[] by number
---@return integer[] train
---@return integer[] eval
local function hold_out(recipe, used, keys)
  local share, ordered, train, eval = recipe.settings.data.holdout, {}, {}, {}
  for position, number in ipairs(used) do
    ordered[position] = keys[number]
  end
  local is_held = holdout.choose(ordered, share)
  for _, number in ipairs(used) do
    table.insert(is_held[keys[number]] and eval or train, number)
  end
  if used[1] and not train[1] then
    local format = "holdout = %g leaves no row to train on, out of %d. Equal rows stay on one side, and "
      .. "a text file is one row; eval = FILE names other rows to evaluate"
    problem.raise(recipe.where "data.holdout", format, share, #used)
  end
  return train, eval
end

---@param recipe Recipe
---@param inputs Inputs
---@param is_pure fun(): boolean whether `format` has kept no state so far
---@return Chosen
---@return (integer|false)[] positions by the number of a row, from 1 through all the files
function selection.choose(recipe, inputs, is_pure)
  local settings, found = recipe.settings.data, scan(recipe, inputs, is_pure)
  local train, eval, skipped = found.t, found.e, found.rows - #found.t - #found.e
  if settings.shuffle then
    tokens.shuffle(train, settings.seed)
  end
  if (settings.limit or #train) < #train then
    train = table.move(train, 1, settings.limit, 1, {})
  end
  if settings.holdout > 0 then
    train, eval = hold_out(recipe, train, found.keys)
  end
  local positions = {}
  for number = 1, found.rows do
    positions[number] = false
  end
  for position = 1, #train + #eval do
    positions[train[position] or eval[position - #train]] = position
  end
  local chosen = { train = #train, eval = #eval, skipped = skipped, unread = found.unread }
  chosen.has_system = found.has_system
  return chosen, positions
end

return selection
