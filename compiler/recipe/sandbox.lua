-- Runs a recipe's Lua with its own globals and under the limits, and remembers where its tables were written.
local json = require "native.json"
local library = require "recipe.library"
local limits = require "host.limits"
local native_limits = require "native.limits"
local patterns = require "recipe.patterns"
local problem = require "host.problem"
local source = require "recipe.source"
local suggest = require "host.suggest"
local system = require "native.system"

local sandbox = {}

local MAX_ROW_DEPTH = 64

---@class RecipeOrigin
---@field place string "file:line" or "--set KEY"
---@field file? string paths are relative to its folder; without one, to the current folder

---@type table<table, { file: string, layout: TableLayout }>
local written = setmetatable({}, { __mode = "k" })
---@type table<function, function>
local originals = setmetatable({}, { __mode = "k" })
---@type table<string, string>
local texts = {} -- by the names of their chunks
---@type table<function, string[]>
local words = setmetatable({}, { __mode = "k" })
local loading = false
local STRING_METATABLE = getmetatable ""

local RESTORE = setmetatable({}, {
  __close = function()
    STRING_METATABLE.__index, loading, patterns.recording = string, false, false
  end,
})

---Every call into a recipe's code goes through here.
---@param place string for errors that have no line of their own
---@param action function
---@param ... any
---@return any
function sandbox.call(place, action, ...)
  local _ <close> = RESTORE
  STRING_METATABLE.__index = library.string_methods
  return (limits.call(place, action, ...))
end

---Calls an action that uses `run_file` or `evaluate`.
---@param place string
---@param action function
---@return any
function sandbox.load(place, action)
  loading, patterns.recording = true, true
  return sandbox.call(place, action)
end

---What leaves the sandbox is read without limits, so it must be as simple as JSON.
---@param value any
---@param depth integer
---@return any value
local function check_plain(value, depth)
  local metatable = type(value) == "table" and getmetatable(value)
  if type(value) == "function" or (metatable and metatable.__index) then
    error "format's result holds a function or a constructor"
  elseif depth > MAX_ROW_DEPTH then
    error("format's result holds itself, or nests deeper than " .. MAX_ROW_DEPTH .. " levels")
  elseif type(value) == "table" then
    for _, item in next, value do
      check_plain(item, depth + 1)
    end
  end
  return value
end

---Wraps a recipe's function of one row.
---@param action function
---@param place string
---@return fun(row: any): any
function sandbox.row_function(action, place)
  local function checked(row)
    return check_plain(action(row), 0)
  end
  local function wrapped(row)
    return sandbox.call(place, checked, row)
  end
  originals[wrapped] = action
  return wrapped
end

---@param wrapped function what `row_function` gave
---@return function action to be inspected, never called
function sandbox.unwrapped(wrapped)
  return originals[wrapped]
end

---@param action function
---@return string[]? tokens of its text; nil unless a recipe wrote it
function sandbox.words_of(action)
  local text = texts[debug.getinfo(action, "S").source]
  words[action] = words[action] or text and source.function_tokens(source.tokens(text), action)
  return words[action]
end

---@return boolean loading false while a function of a row runs
function sandbox.is_loading()
  return loading
end

---@param file string
---@param line integer
---@return RecipeOrigin
local function origin_at(file, line)
  return { place = file .. ":" .. line, file = file }
end

---The line of a recipe file that is running.
---@return RecipeOrigin?
function sandbox.caller()
  local file, line = native_limits.place((coroutine.running()))
  return file and origin_at(file, line)
end

---Where a table's key was written, or the table itself.
---@param container table
---@param key? any
---@return RecipeOrigin?
function sandbox.origin(container, key)
  local record = written[container]
  if not record then
    return nil
  end
  local layout, repeated = record.layout, record.layout.repeated
  if repeated then
    problem.raise(origin_at(record.file, repeated.line).place, "'%s' is set twice in one table", repeated.key)
  end
  return origin_at(record.file, layout.lines[key] or layout.line)
end

---@param vocabulary table<string, function>
---@return table
local function environment(vocabulary)
  local globals = library.globals()
  for name, value in pairs(vocabulary) do
    globals[name] = value
  end
  return setmetatable(globals, {
    __index = function(_, name)
      library.refuse_withheld(name)
      error(("undefined global '%s'%s"):format(name, suggest.hint(name, json.keys(globals))))
    end,
  })
end

---@param path string
---@param text string
---@param globals table
---@return function
local function compile(path, text, globals)
  local chunk, message = load(text, "=" .. path, "t", globals)
  if message == "C stack overflow" then
    problem.raise(path, "brackets and blocks nest too deeply")
  end
  local line, cause = tostring(message):match "^[^\n]-:(%d+): (.*)$"
  cause = line and source.explain(text, tonumber(line) --[[@as integer]], cause)
  return chunk or problem.raise(line and path .. ":" .. line or path, "%s", cause or message)
end

---@param path string
---@param text string
---@param vocabulary table<string, function>
---@return any value what the file returns
function sandbox.run_file(path, text, vocabulary)
  compile(path, text, {}) -- only valid Lua can be instrumented
  texts["=" .. path] = text
  local instrumented, layouts = source.instrument(text)
  local chunk = compile(path, instrumented, environment(vocabulary))
  return (chunk(function(number, container)
    written[container] = loading and { file = path, layout = layouts[number] } or nil
    return container
  end))
end

---@param expression string
---@param vocabulary table<string, function>
---@return any
function sandbox.evaluate(expression, vocabulary)
  local name = "@--set " .. system.hash(expression)
  texts[name] = "return " .. expression
  local chunk, message = load(texts[name], name, "t", environment(vocabulary))
  if not chunk then
    error(source.explain(expression, 1, tostring(message)), 0)
  end
  local value, extra = chunk()
  assert(extra == nil, "expected one value; a list is written { a, b }")
  return value
end

return sandbox
