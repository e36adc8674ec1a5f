-- The kinds of single value that stdlib.lua names: what each accepts, and the setting that it becomes.
local files = require "native.files"
local problem = require "host.problem"
local sandbox = require "recipe.sandbox"
local scores = require "recipe.scores"
local selectors = require "recipe.selectors"
local suggest = require "host.suggest"
local tree = require "recipe.tree"

local values = {}

values.MAX_TEXT_BYTES = 4096
local UNIT_BYTES = { MB = 1e6, GB = 1e9, TB = 1e12, MiB = 2 ^ 20, GiB = 2 ^ 30, TiB = 2 ^ 40 }
local RESERVED_NAMES = { checkpoints = true, stack = true, tensorboard = true } -- other folders of the output
local BOUNDS = { { "min", "at least" }, { "above", "above" }, { "max", "at most" }, { "below", "below" } }

---@class ValueKind
---@field expected? string
---@field textual? boolean takes nothing but strings
---@field read? fun(value: any, field: SchemaField, origin: RecipeOrigin, node: RecipeNode): any nil refuses

---@type table<string, ValueKind>
local kinds = {}

---Whole numbers become integers, so that 32 and 32.0 give the same plan.
---@param value any
---@param field table its bounds
---@return number?
local function read_number(value, field)
  local fits = type(value) == "number"
    and value >= (field.min or -math.huge) and value > (field.above or -math.huge)
    and value <= (field.max or math.huge) and value < (field.below or math.huge)
  return fits and (math.tointeger(value) or value) or nil
end

---@param value any
---@param field table its bounds
---@return integer?
local function read_integer(value, field)
  local number = read_number(value, field)
  return number and math.tointeger(number)
end

---@param value any
---@return string?
local function read_text(value)
  local fits = type(value) == "string" and #value <= values.MAX_TEXT_BYTES and value:find "^[^\0]+$"
  return fits and utf8.len(value) and value or nil
end

---@param value any such as "12GiB"
---@return number? amount
---@return string? unit
local function split_unit(value)
  local amount, unit = (read_text(value) or ""):match "^([%d.]+) ?([%a%%]+)$"
  amount = tonumber(amount or "")
  return amount, amount and unit
end

kinds.number = { expected = "a number", read = read_number }
kinds.integer = { expected = "a whole number", read = read_integer }
kinds.text = { expected = "a string", textual = true, read = read_text }

kinds.boolean = { expected = "true or false" }
function kinds.boolean.read(value)
  if type(value) == "boolean" then
    return value
  end
end

kinds.bits = { expected = "32 or 8" }
function kinds.bits.read(value)
  return (value == 32 or value == 8) and math.tointeger(value) or nil
end

kinds.word = { textual = true }
function kinds.word.read(value, field)
  return values.is_listed(value, field.words) and value or nil
end

kinds.path = { expected = "a path", textual = true }
function kinds.path.read(value, _, origin)
  if read_text(value) and (value .. "/"):find "^~/" then -- as an output, it would make a folder named ~
    problem.raise(origin.place, "%s: only a shell expands ~; write the path in full", value)
  end
  return read_text(value) and tree.path(origin, value)
end

kinds.name = {
  expected = "up to 64 letters, digits, '_' and '-' (but not \"checkpoints\", \"stack\" or \"tensorboard\")",
  textual = true,
}
function kinds.name.read(value)
  local fits = read_text(value) and #value <= 64 and value:find "^[%w_][%w_-]*$"
  return fits and not RESERVED_NAMES[value:lower()] and value or nil
end

kinds.size = { expected = 'a size such as "12GiB" (MiB, GiB, TiB, MB, GB or TB)', textual = true }
function kinds.size.read(value)
  local amount, unit = split_unit(value)
  return UNIT_BYTES[unit] and read_integer(amount * UNIT_BYTES[unit] // 1, { min = 1, max = 1 << 53 })
end

kinds.span = { expected = 'a number of steps, a share such as "20%" or "epoch"' }
function kinds.span.read(value, field)
  local steps = read_integer(value, { min = field.min, below = 1 << 31 })
  local amount, unit = split_unit(value)
  if steps then
    return { steps = steps }
  elseif value == "epoch" then
    return { epochs = 1 }
  elseif unit == "%" and amount <= 100 and (amount > 0 or field.min == 0) then
    return { fraction = amount / 100 }
  elseif unit == "min" and field.minutes and read_number(amount, { above = 0 }) then
    return { minutes = read_number(amount, {}) }
  end
end

kinds.selector = { expected = 'a selector such as "q_proj"', textual = true }
function kinds.selector.read(value, _, origin)
  return read_text(value) and selectors.parse(value, origin.place) and value
end

kinds.token = { expected = "a token's text or id" }
function kinds.token.read(value)
  return read_text(value) or read_integer(value, { min = 0 })
end

kinds.label = { expected = "a name or a whole number" }
function kinds.label.read(value)
  return read_text(value) or read_integer(value, {})
end

kinds.callback = { expected = "a function" }
function kinds.callback.read(value, _, origin)
  return type(value) == "function" and sandbox.row_function(value, origin.place) or nil
end

kinds.score = { expected = "a function" }
function kinds.score.read(value, _, origin)
  return type(value) == "function" and scores.register(value, origin.place) or nil
end

kinds.variables = { expected = "a table of strings, numbers and booleans, by name" }
function kinds.variables.read(_, _, _, node)
  local variables = node.children and not node.constructor and {} or nil
  for name, child in pairs(variables and node.children or {}) do
    local is_plain = type(child.value) == "boolean" or read_text(child.value) or read_number(child.value, {})
    if not (read_text(name) and is_plain) then
      return nil
    end
    variables[name] = child.value
  end
  return variables
end

kinds.model = { expected = "a folder or a hub id", textual = true }
function kinds.model.read(value, _, origin)
  if not read_text(value) then
    return nil
  end
  local folder, name = tree.path(origin, value), value:gsub("^%w[%w._-]*/", "")
  if files.is_folder(folder) then
    return { folder = folder }
  elseif files.exists(folder) then
    problem.raise(origin.place, "the model %s is a file; name the folder that holds config.json", folder)
  elseif not name:find "^[%w_][%w._-]*$" or value:find "%.%." or value:find "%-%-" then
    problem.raise(origin.place, "the model folder %s does not exist", folder)
  end
  return { id = value }
end

kinds.template = { expected = "a file or Jinja text", textual = true }
function kinds.template.read(value, field, origin)
  if values.is_listed(value, field.words) then
    return { name = value }
  elseif type(value) == "string" and value:find "{[{%%]" then
    return { text = value }
  elseif read_text(value) then
    local path = tree.path(origin, value)
    if not files.exists(path) then
      local hint = suggest.hint(value, field.words)
      problem.raise(origin.place, "the chat template %s does not exist%s", path, hint)
    end
    return { file = path }
  end
end

---@param value any
---@param list? any[]
---@return boolean
function values.is_listed(value, list)
  for _, item in ipairs(list or {}) do
    if item == value then
      return true
    end
  end
  return false
end

---@param field SchemaField
---@return boolean
function values.takes_only_text(field)
  return kinds[field.kind] ~= nil and kinds[field.kind].textual == true
end

---@param field SchemaField
---@param node RecipeNode
---@return any setting nil if the field does not take the value
function values.read(field, node)
  return (kinds[field.kind].read(node.value, field, node.origin, node))
end

---@param field SchemaField
---@return string?
local function describe_kind(field)
  if field.kind == "list" then
    local upper = field.max == field.min and "" or field.max and " to " .. field.max or " or more"
    return ("a list of %d%s, each %s"):format(field.min, upper, values.expected(field.item))
  elseif field.kind == "table" then
    return "a plain table"
  elseif field.kind == "span" then
    return kinds.span.expected .. (field.minutes and ' or minutes such as "15min"' or "")
  end
  local bounds = {}
  for _, bound in ipairs(BOUNDS) do
    bounds[#bounds + 1] = field[bound[1]] and bound[2] .. " " .. field[bound[1]]
  end
  local noun = kinds[field.kind] and kinds[field.kind].expected
  return #bounds > 0 and ("%s (%s)"):format(noun, table.concat(bounds, ", ")) or noun
end

---All that a field takes, as a message words it.
---@param field SchemaField
---@return string
function values.expected(field)
  local forms = {}
  for _, name in ipairs(field.constructors or {}) do
    forms[#forms + 1] = name .. " {...}"
  end
  for _, word in ipairs(field.words or {}) do
    forms[#forms + 1] = '"' .. word .. '"'
  end
  forms[#forms + 1] = field.count and describe_kind(field.count)
  forms[#forms + 1] = describe_kind(field)
  return table.concat(forms, " or ")
end

return values
