-- Where llama.cpp keeps a module's weights: under which names, and in what order of rows and columns.
local architectures = require "export.gguf.architectures"
local problem = require "host.problem"

---@class Share
---@field kind string such as "attn_q"
---@field name string with its layer's prefix
---@field layer? integer from 0
---@field row_count integer
---@field row_order? integer[] for each of its rows the module's, from 0; none if nothing moves
---@field column_order? integer[] likewise

---@param count integer
---@param first integer
---@param step integer
---@param dealing? Dealing
---@return integer[]
local function order_of(count, first, step, dealing)
  local order = {}
  for index = 0, count - 1 do
    local source = index
    if dealing and index >= (dealing.start or 0) then
      local unit, groups = dealing.unit, dealing.groups
      local piece = (index - (dealing.start or 0)) // unit % (groups * dealing.members)
      source = index + (piece % groups * dealing.members + piece // groups - piece) * unit
    end
    order[index + 1] = first + step * source
  end
  return order
end

---@param architecture Architecture
---@param traits Traits
---@param module string
---@param rows integer of its weight, or the length of a vector
---@param columns integer
---@return Share[] shares one, as a rule
return function(architecture, traits, module, rows, columns)
  local layer, path = module:match "%.(%d+)%.(.*)$"
  path = path or module:match "[^.]*$"
  local named = (architecture.modules or {})[path] or architectures.MODULES[path]
    or problem.raise(nil, "qlc has no GGUF name for %s", module)
  local kinds, shares = type(named) == "table" and named or { named }, {}
  local row_dealings, column_dealings = {}, {}
  if architecture.dealings then
    row_dealings, column_dealings = architecture.dealings(traits)
  end
  for index, kind in ipairs(kinds) do
    local count, moves = rows // #kinds, row_dealings[kind] or #kinds > 1
    local first, step = (index - 1) * (kinds.alternate and 1 or count), kinds.alternate and #kinds or 1
    shares[index] = {
      kind = kind, name = layer and ("blk.%s.%s"):format(layer, kind) or kind, layer = tonumber(layer or ""),
      row_count = count,
      row_order = moves and order_of(count, first, step, row_dealings[kind]) or nil,
      column_order = column_dealings[kind] and order_of(columns, 0, 1, column_dealings[kind]),
    }
  end
  return shares
end
