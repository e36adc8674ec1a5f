-- A recipe's text. Lua forgets where a table's keys were written, so each table constructor is wrapped in a
-- call that reports the new table along with the lines of its keys. Line numbers do not change.
local files = require "native.files"
local lpeg = require "lpeg"
local problem = require "host.problem"

local source = {}

local MAX_BYTES = 1 << 20

---@class TableLayout
---@field line integer of the opening brace
---@field lines table<string|integer, integer> by key
---@field repeated? { key: string, line: integer } the first key that is written twice

local P, R, S, C, Cp = lpeg.P, lpeg.R, lpeg.S, lpeg.C, lpeg.Cp
local long_string = lpeg.Cmt("[" * C(P "=" ^ 0) * "[", function(text, position, level)
  return select(2, text:find("]" .. level .. "]", position, true)) + 1
end)
local comment = "--" * (long_string + (1 - P "\n") ^ 0)
local blank = (S " \t\n\v\f" + comment) ^ 0
local word = (R("az", "AZ", "09") + "_") ^ 1

---@param quote string
---@return any
local function quoted(quote)
  return quote * ("\\" * P(1) + (1 - P(quote))) ^ 0 * quote
end

-- Captures a token's start, its text and the position after it. The text is already known to be valid Lua.
local TOKEN = blank * Cp() * C(long_string + quoted '"' + quoted "'" + word + 1) * Cp()
local ASSIGNMENT = blank * "=" * -P "="

local NESTING = {
  ["("] = 1, ["["] = 1, ["function"] = 1, ["if"] = 1, ["do"] = 1, ["repeat"] = 1,
  [")"] = -1, ["]"] = -1, ["end"] = -1, ["until"] = -1,
}

---@class OpenTable
---@field layout TableLayout
---@field depth integer brackets and blocks open within the current field
---@field in_field boolean
---@field items integer fields without a key so far

---@param open OpenTable
---@param token string
---@param line integer
---@param is_key boolean whether "=" follows
local function note_token(open, token, line, is_key)
  local layout = open.layout
  if not open.in_field and is_key then
    layout.repeated = layout.repeated or layout.lines[token] and { key = token, line = line }
    layout.lines[token] = line
  elseif not open.in_field and token ~= "[" then
    open.items = open.items + 1
    layout.lines[open.items] = line
  end
  open.depth = open.depth + (NESTING[token] or 0)
  open.in_field = open.depth > 0 or (token ~= "," and token ~= ";")
end

---Rewrites valid Lua as a chunk that takes a function `mark(layout_number, table)`, which returns the table.
---@param text string
---@return string
---@return TableLayout[]
function source.instrument(text)
  -- A closing variable rules out tail calls, which would forget the line of a `return`.
  local pieces, layouts, stack = { "local qlc_mark, qlc_frame <close> = ...; " }, {}, {}
  local position, line, counted, in_parameters, functions = 1, 1, 1, false, 0
  while true do
    local start, token, after = TOKEN:match(text, position)
    if not start then
      return table.concat(pieces), layouts
    end
    line, counted = line + select(2, text:sub(counted, start - 1):gsub("\n", "")), start
    if #stack > 0 then
      note_token(stack[#stack], token, line, ASSIGNMENT:match(text, after) ~= nil)
    end
    if token == "{" then
      layouts[#layouts + 1] = { line = line, lines = {} }
      stack[#stack + 1] = { layout = layouts[#layouts], depth = 0, in_field = false, items = 0 }
      token = ("(qlc_mark(%d, {"):format(#layouts)
    elseif token == "}" then
      stack[#stack], token = nil, "}))"
    elseif token == "function" then
      in_parameters, functions = true, functions + 1
    elseif token == ")" and in_parameters then
      token, in_parameters = (") local qlc_frame_%d <close> = nil; "):format(functions), false
    end
    pieces[#pieces + 1] = text:sub(position, start - 1) .. token
    position = after
  end
end

---@param text string
---@return string[] tokens without comments; none unless the text is valid Lua
function source.tokens(text)
  local tokens = {}
  local _, token, after = TOKEN:match(load(text, nil, "t") and text or "")
  while token do
    tokens[#tokens + 1] = token
    _, token, after = TOKEN:match(text, after)
  end
  return tokens
end

local BLOCKS = { ["function"] = 1, ["if"] = 1, ["do"] = 1, ["end"] = -1 }

---Only the name of a local tells apart two functions of one line, and a dump has those of inner ones too.
---@param tokens string[] of a whole text
---@param action function made by that text
---@return string[] tokens the function's own, or all if the text was not instrumented
function source.function_tokens(tokens, action)
  local number, own, depth = math.huge, {}, 0
  for digits in string.dump(action):gmatch "qlc_frame_(%d+)" do
    number = math.min(number, tonumber(digits) --[[@as integer]])
  end
  for _, token in ipairs(tokens) do
    number = token == "function" and number - 1 or number
    if number <= 0 then
      own[#own + 1], depth = token, depth + (BLOCKS[token] or 0)
      if depth == 0 then
        return own
      end
    end
  end
  return tokens
end

-- What word processors and web pages put in place of what Lua needs.
local LOOKALIKES = {
  ["“"] = "the curly quote “; type \" instead", ["”"] = "the curly quote ”; type \" instead",
  ["„"] = "the curly quote „; type \" instead",
  ["‘"] = "the curly quote ‘; type ' instead", ["’"] = "the curly quote ’; type ' instead",
  ["–"] = "the dash –; type - or -- instead", ["—"] = "the dash —; type - or -- instead",
  ["−"] = "the minus sign −; type - instead", ["\u{A0}"] = "a no-break space; type a space instead",
}

---@param text string
---@param line_number integer where Lua's parser stopped
---@param cause string its message
---@return string cause which names a character that only looks like Lua's, if that is what stopped it
function source.explain(text, line_number, cause)
  local lines, line = text:gmatch "[^\n]*", ""
  for _ = 1, line_number do
    line = lines() or ""
  end
  local stray, unfinished = cause:match "near '<\\(%d+)>'", cause:match "unfinished string near (.*)"
  local code = line:gsub('"[^"]*"', ""):gsub("'[^']*'", "")
  for character in (unfinished or stray and code or ""):gmatch(utf8.charpattern) do
    local advice = LOOKALIKES[character]
    if advice and (stray and character:byte() == tonumber(stray) or unfinished and advice:find "quote") then
      return "found " .. advice
    end
  end
  return cause
end

---@param path string
---@return string text with no byte order mark, and with "\n" for every line end
function source.read(path)
  if files.is_plan(path) then
    problem.raise(path, "this is a plan, where a recipe is needed")
  elseif files.is_folder(path) then
    problem.raise(path, "this is a folder; name a recipe, such as recipe.lua")
  end
  local text = files.read(path, MAX_BYTES):gsub("^\u{FEFF}", ""):gsub("\r\n?", "\n")
  local valid, bad_position = utf8.len(text)
  if not valid then
    local _, line_ends = text:sub(1, bad_position):gsub("\n", "")
    problem.raise(path .. ":" .. line_ends + 1, "a recipe must be UTF-8 text")
  end
  return text
end

return source
