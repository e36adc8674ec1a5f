-- Finds a GPU's entry: by its name in the catalogue or the recipe's file, or from what the driver reports.
local catalogue = require "hardware.catalogue"
local configs = require "models.config"
local json = require "native.json"
local problem = require "host.problem"
local suggest = require "host.suggest"
local values = require "recipe.values"
local with = require "host.with"

local cards = {}

local MIB = 1 << 20
local SAME_SIZE = 1.03 -- drivers keep a little more or less of a card for themselves

---@param name string
---@return string
local function squeezed(name)
  return (name:upper():gsub("[%s_-]", ""))
end

---A whole name comes before a family's, so that adding "H100-PCIe" does not change what "H100" means.
---@param entries CatalogueEntry[]
---@param name string
---@return integer? index
local function find_entry(entries, name)
  for _, part in ipairs { ".*", "^[^-]*" } do
    for index, entry in ipairs(entries) do
      if squeezed(entry.name:match(part)) == squeezed(name) then
        return index
      end
    end
  end
end

local FIELDS = {
  "capability", "memory_mib", "reserve_mib", "tflops", "fp32_tflops", "gb_per_s", "link_gb_per_s",
  "peer_gb_per_s", "network_gb_per_s", "message_us", "spare_host_mib",
}
local WHOLE_FIELDS = { capability = true, memory_mib = true, reserve_mib = true, spare_host_mib = true }
local LEAST_FIGURE, MOST_FIGURE = 1e-4, 1e7 -- far beyond any real one, and predictions stay finite

local CPU = { name = "CPU", peer_gb_per_s = 3, network_gb_per_s = 3, message_us = 30 }
local CPU_FIELDS = { "peer_gb_per_s", "network_gb_per_s", "message_us" }

---@param given Config
---@param field string
---@param default? number
---@return number
local function read_figure(given, field, default)
  local figure = given:get(field) or default
  return type(figure) == "number" and figure >= LEAST_FIGURE and figure <= MOST_FIGURE and figure
    or given:refuse(field, ("a number from %g to %d"):format(LEAST_FIGURE, MOST_FIGURE))
end

---@param file Config
---@param name string
---@param base? CatalogueEntry ours of that name, which fills in what the file leaves out
---@return CatalogueEntry
local function read_entry(file, name, base)
  local given = file:section(name)
  local entry = with(base or { name = name }, { measured = false }) ---@type table<string, any>
  local defaults, fields = base or catalogue.CAUTIOUS, base == CPU and CPU_FIELDS or FIELDS
  for _, field in ipairs(json.keys(given.values)) do
    if not values.is_listed(field, fields) then
      problem.raise(file.path, "%s has the unknown field '%s'%s", name, field, suggest.hint(field, fields))
    end
  end
  for _, field in ipairs(fields) do
    local read = WHOLE_FIELDS[field] and given.size or read_figure
    entry[field] = read(given, field, defaults[field])
  end
  if entry.capability and entry.capability < 10 then
    given:refuse("capability", "the version without its dot, such as 90 for 9.0")
  end
  return entry
end

---@param recipe Recipe
---@return Config?
local function file_of(recipe)
  local path = recipe.settings.hardware.catalogue
  return path and problem.at(recipe.where "hardware.catalogue", configs.read, path)
end

---@param recipe Recipe
---@return CatalogueEntry[] entries ours as corrected and extended by the recipe's file
local function all_entries(recipe)
  local file, ours = file_of(recipe), catalogue.entries
  local entries = table.move(ours, 1, #ours, 1, {})
  if file then
    for _, name in ipairs(json.keys(file.values)) do
      local index = find_entry(ours, name) or #entries + 1
      entries[index] = name ~= CPU.name and read_entry(file, name, ours[index]) or nil
    end
  end
  return entries
end

---@param recipe Recipe
---@return CatalogueEntry
function cards.named(recipe)
  local wanted, entries, names = recipe.settings.hardware.gpu, all_entries(recipe), {}
  for index, entry in ipairs(entries) do
    names[index] = entry.name
  end
  local format = "unknown GPU '%s' (qlc knows %s)%s\n"
    .. 'To add a card, describe it in a JSON file: gpus { "NAME", catalogue = "gpus.json" }'
  return entries[find_entry(entries, wanted)]
    or problem.raise(recipe.where "hardware.gpu", format, wanted, table.concat(names, ", "),
      suggest.hint(wanted, names))
end

---A listed card whose memory is not its entry's, as ECC can make it, keeps the entry's speeds.
---@param recipe Recipe
---@param gpu LocalDevice
---@return CatalogueEntry
function cards.installed(recipe, gpu)
  for _, entry in ipairs(all_entries(recipe)) do
    local is_listed = entry.driver_name and gpu.name:find(entry.driver_name) and not gpu.name:find " MIG "
    if is_listed or entry.name == gpu.name then
      local memory_mib = gpu.memory_bytes // MIB
      local is_as_listed = memory_mib >= entry.memory_mib and memory_mib < SAME_SIZE * entry.memory_mib
      return is_as_listed and entry or with(entry, { memory_mib = memory_mib })
    end
  end
  -- The slowest that Ampere and later come in: 512 16-bit operations a processor a cycle, at 1.5 GHz.
  local tflops = gpu.processors * 512 * 1.5e-3
  return with(catalogue.CAUTIOUS, {
    name = gpu.name, capability = gpu.capability, memory_mib = gpu.memory_bytes // MIB,
    tflops = tflops, fp32_tflops = tflops / 4, gb_per_s = gpu.bytes_per_s / 1e9, link_gb_per_s = 11,
  })
end

---@param recipe Recipe
---@return CatalogueEntry entry of CPU ranks, which has only their links
function cards.cpu(recipe)
  local file = file_of(recipe)
  return file and file:get(CPU.name) and read_entry(file, CPU.name, CPU) or CPU
end

---@param entry CatalogueEntry
---@return table? fields that a catalogue file must give to describe it
function cards.given(entry)
  local ours, given = catalogue.entries[find_entry(catalogue.entries, entry.name)] or {}, {}
  for _, field in ipairs(FIELDS) do
    given[field] = entry[field] ~= ours[field] and entry[field] or nil
  end
  return next(given) and given
end

return cards
