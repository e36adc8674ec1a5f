-- Selectors, such as "q_proj" or "layers[16:].mlp.*", which choose modules by the end of their dotted paths.
local json = require "native.json"
local lpeg = require "lpeg"
local meanings = require "recipe.meanings"
local problem = require "host.problem"
local suggest = require "host.suggest"

local selectors = {}

local MAX_LISTED = 16

---One part of a path: a glob, an index or a slice.
---@class SelectorStep
---@field glob? string
---@field index? integer
---@field start? integer
---@field stop? integer
---@field stride? integer

local P, R, S, C, Cg, Ct = lpeg.P, lpeg.R, lpeg.S, lpeg.C, lpeg.Cg, lpeg.Ct

---@param what string
---@return any pattern that stops the match with a mistake
local function expected(what)
  return P(function(_, column)
    error { column = column, expected = what }
  end)
end

local space = P " " ^ 0
local digits = R "09" * R "09" ^ -8

---@param name string
---@param pattern any
---@return any
local function number(name, pattern)
  return Cg(pattern / tonumber, name) * space
end

local signed = P "-" ^ -1 * digits
local stride = number("stride", -P "0" * digits) + #S "-0" * expected "a step above 0"
local slice = number("start", signed) ^ -1 * ":" * space * number("stop", signed) ^ -1
  * (":" * space * stride ^ -1) ^ -1
local subscript = "[" * space * Ct(slice + number("index", signed) + expected "an index or a slice")
  * ("]" + expected "']'")
local glob = Ct(Cg(C((R("az", "AZ", "09") + S "_*") ^ 1), "glob")) + expected "a name or '*'"
local part = glob * subscript ^ 0
local SELECTOR = Ct(part * ("." * part) ^ 0) * (-1 + expected "'.', '[' or the end")

---@param text string
---@param place? string
---@return SelectorStep[]
function selectors.parse(text, place)
  if text == "all-linear" then
    problem.raise(place, '"all-linear" stands alone; in a list, "*" matches every linear module')
  end
  local ok, result = pcall(lpeg.match, SELECTOR, text)
  if not ok then
    local pointer = ("\n  %s\n  %s^"):format(text, (" "):rep(result.column - 1))
    problem.raise(place, "bad selector at column %d: expected %s%s", result.column, result.expected, pointer)
  end
  return result
end

---Takes each piece between stars at its first place, so it never backtracks.
---@param pattern string
---@param name string
---@return boolean
local function glob_matches(pattern, name)
  local position = 1
  for piece in ("^" .. pattern .. "$"):gmatch "[^*]+" do
    local _, last = ("^" .. name .. "$"):find(piece, position, true)
    if not last then
      return false
    end
    position = last + 1
  end
  return true
end

---@param step SelectorStep
---@param index integer
---@param length integer
---@return boolean
local function subscript_matches(step, index, length)
  local function from_start(bound)
    return bound < 0 and bound + length or bound
  end
  if step.index then
    return index == from_start(step.index)
  end
  local start, stop = math.max(from_start(step.start or 0), 0), from_start(step.stop or length)
  return index >= start and index < stop and (index - start) % (step.stride or 1) == 0
end

---@class PathPart
---@field name string
---@field index? integer
---@field list { length: integer } shared by the parts that have the same parent

---@param modules string[]
---@return PathPart[][]
local function split(modules)
  local paths, lists = {}, {}
  for position, module in ipairs(modules) do
    paths[position] = {}
    for start, name in module:gmatch "()([^.]+)" do
      local parent, index = module:sub(1, start - 1), tonumber(name:match "^%d+$" or "")
      lists[parent] = lists[parent] or { length = 0 }
      lists[parent].length = math.max(lists[parent].length, (index or -1) + 1)
      table.insert(paths[position], { name = name, index = index, list = lists[parent] })
    end
  end
  return paths
end

---Whether the steps match the parts of the path that end at `last`.
---@param steps SelectorStep[]
---@param path PathPart[]
---@param last integer
---@return boolean
local function matches_at(steps, path, last)
  for position, step in ipairs(steps) do
    local found = path[last - #steps + position]
    if step.glob then
      if not glob_matches(step.glob, found.name) then
        return false
      end
    elseif not (found.index and subscript_matches(step, found.index, found.list.length)) then
      return false
    end
  end
  return true
end

---A selector that ends in a lone star or a subscript takes everything beneath it too.
---@param steps SelectorStep[]
---@param path PathPart[]
---@return boolean
local function matches(steps, path)
  local takes_subtree = (steps[#steps].glob or "*") == "*"
  for last = takes_subtree and #steps or math.max(#steps, #path), #path do
    if matches_at(steps, path, last) then
      return true
    end
  end
  return false
end

---@param text string
---@param names string[] the model's modules, after their last index
---@param leaves table<string, true> their last names
---@param for_lora boolean
---@return string hint the end of a message, or ""
local function hint_for(text, names, leaves, for_lora)
  local leaf = text:match "^.*%.(.*)$" or text
  if leaves[leaf] or leaf:find "[*[]" then
    return ""
  end
  local meaning = meanings.explain(leaf, names, for_lora)
  return meaning and "; " .. meaning or suggest.hint(leaf, json.keys(leaves))
end

---Lists the modules' names after their last index, and the indices.
---@param texts string[]
---@param paths PathPart[][]
---@param place? string
---@param for_lora boolean
local function refuse_unmatched(texts, paths, place, for_lora)
  local names, leaves, ranges = {}, {}, {}
  for _, path in ipairs(paths) do
    local tail = {}
    for position, found in ipairs(path) do
      tail[#tail + 1] = found.name
      if found.index and position > 1 then
        tail = {}
        ranges[("%s[0:%d]"):format(path[position - 1].name, found.list.length)] = true
      end
    end
    names[table.concat(tail, ".")], leaves[path[#path].name] = true, true
  end
  local quoted, hints = {}, {}
  for index = 1, math.min(#texts, MAX_LISTED) do
    quoted[index] = "'" .. texts[index] .. "'"
    hints[index] = hint_for(texts[index], json.keys(names), leaves, for_lora)
  end
  quoted[#quoted + 1] = #texts > MAX_LISTED and ("%d more"):format(#texts - MAX_LISTED) or nil
  local phrase = #texts == 1 and "selector %s matches" or "selectors %s match"
  local subject = phrase:format(meanings.list(quoted))
  local within = next(ranges) and ", in " .. table.concat(json.keys(ranges), ", ") or ""
  local format = "the %s no module; the model has %s%s%s"
  problem.raise(place, format, subject, table.concat(json.keys(names), ", "), within, table.concat(hints))
end

---@param steps SelectorStep[]
---@param paths PathPart[][]
---@return integer[]
local function positions_matching(steps, paths)
  local positions = {}
  for position, path in ipairs(paths) do
    positions[#positions + 1] = matches(steps, path) and position or nil
  end
  return positions
end

local last_split = {} -- a stack of adapters selects from one model many times

---@param targets string|string[] "all-linear", or selectors that must each match something
---@param modules string[] paths such as "model.layers.3.self_attn.q_proj"
---@param place? string
---@param routers? table<string, true> if the modules are linear: those that a final star leaves out
---@return string[] chosen in the order of `modules`
function selectors.select(targets, modules, place, routers)
  local key = table.concat(modules, " ")
  last_split = last_split.key == key and last_split or { key = key, paths = split(modules), found = {} }
  local paths, chosen, result, unmatched = last_split.paths, {}, {}, {}
  for _, text in ipairs(type(targets) == "table" and targets or { "*" }) do
    local steps, matched = selectors.parse(text, place), false
    local left_out = (steps[#steps].glob or "*"):find "%*" and routers or {}
    last_split.found[text] = last_split.found[text] or positions_matching(steps, paths)
    for _, position in ipairs(last_split.found[text]) do
      if not left_out[modules[position]] then
        chosen[position], matched = true, true
      end
    end
    unmatched[#unmatched + 1] = not matched and text or nil
  end
  if #unmatched > 0 then
    refuse_unmatched(unmatched, paths, place, routers ~= nil)
  end
  for position, module in ipairs(modules) do
    result[#result + 1] = chosen[position] and module or nil
  end
  return result
end

---@param targets string|string[]
---@param linears Linear[] of which routers are chosen only by name
---@param place? string
---@return string[] modules
function selectors.select_linears(targets, linears, place)
  local modules, routers = {}, {}
  for index, linear in ipairs(linears) do
    modules[index], routers[linear.module] = linear.module, linear.router
  end
  return selectors.select(targets, modules, place, routers)
end

return selectors
