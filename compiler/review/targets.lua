-- The modules that an adapter gained or lost, with repeated layers folded.
local ranges = require("planner.digest").ranges

local targets = {}

---@param layers integer[] rising
---@return boolean
local function is_strided(layers)
  for index = 3, #layers do
    if layers[index] - layers[index - 1] ~= layers[2] - layers[1] then
      return false
    end
  end
  return #layers > 4 and layers[2] - layers[1] > 1
end

---@param layers integer[] rising
---@return string such as "layers 0-3, 8" or "layers 0, 2, ..., 30"
local function name_layers(layers)
  if is_strided(layers) then
    return ("layers %d, %d, ..., %d"):format(layers[1], layers[2], layers[#layers])
  end
  return (#layers == 1 and "layer " or "layers ") .. ranges(layers)
end

---A table whose missing entries become empty lists, and a list of its keys in the order of their first use.
---@return table<string, any[]> groups
---@return string[] order
local function grouping()
  local order = {}
  local function start(groups, key)
    order[#order + 1], groups[key] = key, {}
    return groups[key]
  end
  return setmetatable({}, { __index = start }), order
end

---@param modules string[] in the model's order
---@return string[] lines one for each set of layers, such as "layers 16-31: mlp.up_proj, mlp.down_proj"
function targets.fold(modules)
  local layers_of, names = grouping()
  local lines = {}
  for _, module in ipairs(modules) do
    local layer, name = module:match "%.(%d+)%.(.*)$"
    table.insert(layer and layers_of[name] or lines, tonumber(layer) or module)
  end
  local names_in, sets = grouping()
  for _, name in ipairs(names) do
    table.insert(names_in[name_layers(layers_of[name])], name)
  end
  for _, set in ipairs(sets) do
    lines[#lines + 1] = set .. ": " .. table.concat(names_in[set], ", ")
  end
  return lines
end

---@param adapter Adapter
---@param other Adapter
---@return string[] lines the folded modules that only `adapter` has
function targets.only_in(adapter, other)
  local shared, modules = {}, {}
  for _, target in ipairs(other.targets) do
    shared[target.module] = true
  end
  for _, target in ipairs(adapter.targets) do
    modules[#modules + 1] = not shared[target.module] and target.module or nil
  end
  return targets.fold(modules)
end

return targets
