local json = require "native.json"
local planner = require "planner"
local problem = require "frontend.problem"
local report = require "planner.report"
local system = require "native.system"

local SHOWN = { "recipe", "model", "tokens", "saved_adapters", "training", "device", "fingerprints" }

---A line for each setting, so that a change to one is a change to one line.
---@param key string
---@param value any
---@param lines string[]
local function list_settings(key, value, lines)
  if type(value) ~= "table" or (json.is_array(value) and type(value[1]) ~= "table") then
    lines[#lines + 1] = ("%s = %s\n"):format(key, json.encode(value))
    return
  end
  for index, item in ipairs(value) do
    list_settings(key .. "." .. (item.name or index), item, lines)
  end
  for _, name in ipairs(json.keys(value)) do
    list_settings(key .. "." .. name, value[name], lines)
  end
end

---@type Command
return {
  summary = "list a plan's settings and instructions as stable text",
  operands = { "PLAN_OR_RECIPE" },
  flags = {
    { name = "--full", help = "list every layer, with byte offsets and seeds" },
    { name = "--passes", help = "for a recipe, list the graph after each pass instead" },
  },
  run = function(options, path)
    local manifest, graph, dumps = planner.inspect(path, options.set, options.passes)
    if options.passes then
      return system.print(dumps or error(problem.new(path .. ": --passes takes a recipe", problem.USAGE)))
    end
    local lines = {}
    for _, key in ipairs(SHOWN) do
      list_settings(key, manifest[key], lines)
    end
    system.print(table.concat(lines) .. "\n" .. graph:listing(options.full))
    system.print("\nmemory\n" .. report.memory(manifest.summary.devices[1]))
  end,
}
