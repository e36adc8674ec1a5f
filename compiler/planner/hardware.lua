-- Turns a recipe's hardware and precision into the device that the plan is made for.
local catalogue = require "planner.catalogue"
local configs = require "models.config"
local devices = require "native.devices"
local json = require "native.json"
local problem = require "frontend.problem"
local suggest = require "frontend.suggest"
local values = require "frontend.values"

local hardware = {}

local MIB, GIB = 1 << 20, 1 << 30
local MAX_LOCAL_CPU_PARAMETERS = 1000000000
local AMPERE, HOPPER = 80, 90
local TOO_OLD = "the %s is older than Ampere, and this version has no kernels for it"

-- What the H100 sustains, as a share of its data sheet. Other cards run the portable attention kernels.
local MATMUL_SHARE, BANDWIDTH_SHARE = 0.725, 0.92
local ATTENTION_SHARES = { hopper = 0.51, portable = 0.27, fp32 = 0.05 }

---@class Device
---@field backend "cuda"|"cpu"
---@field name string
---@field measured boolean
---@field precision "bf16"|"fp16"|"fp32"
---@field least_capability? integer
---@field unsupported? string why a job for it can be explained but not compiled
---@field card_bytes? integer what the GPU has, whatever the cap
---@field capacity_bytes? integer absent when there is no limit
---@field host_capacity_bytes? integer
---@field reserve_bytes integer what the process takes beside its arena
---@field flops_per_s number
---@field attention_flops_per_s number
---@field bytes_per_s number
---@field link_bytes_per_s number
---@field launch_s number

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
}
local WHOLE_FIELDS = { capability = true, memory_mib = true, reserve_mib = true }

---@param file Config
---@param name string
---@param base? CatalogueEntry ours of that name, which fills in what the file leaves out
---@return CatalogueEntry
local function read_entry(file, name, base)
  local given = file:section(name)
  local entry = { name = base and base.name or name } ---@type table<string, any>
  local defaults = base or { reserve_mib = catalogue.CAUTIOUS_RESERVE_MIB }
  if json.is_array(file:get(name)) then
    file:refuse(name, "an object")
  end
  for _, field in ipairs(json.keys(given.values)) do
    if not values.is_listed(field, FIELDS) then
      problem.raise(file.path, "%s has the unknown field '%s'%s", name, field, suggest.hint(field, FIELDS))
    end
  end
  for _, field in ipairs(FIELDS) do
    local read = WHOLE_FIELDS[field] and given.size or given.positive
    entry[field] = read(given, field, defaults[field])
  end
  if entry.capability < 10 then
    given:refuse("capability", "the version without its dot, such as 90 for 9.0")
  end
  return entry
end

---@param recipe Recipe
---@return CatalogueEntry[] entries ours as corrected and extended by the recipe's file
local function all_entries(recipe)
  local path, ours = recipe.settings.hardware.catalogue, catalogue.entries
  local entries = table.move(ours, 1, #ours, 1, {})
  if path then
    local file = problem.at(recipe.where "hardware.catalogue", configs.read, path)
    for _, name in ipairs(json.keys(file.values)) do
      local index = find_entry(ours, name) or #entries + 1
      entries[index] = read_entry(file, name, ours[index])
    end
  end
  return entries
end

---@param recipe Recipe
---@return CatalogueEntry
local function named_entry(recipe)
  local wanted, entries, names = recipe.settings.hardware.gpu, all_entries(recipe), {}
  for index, entry in ipairs(entries) do
    names[index] = entry.name
  end
  local format = "unknown GPU '%s' (the catalogue has %s)%s"
  return entries[find_entry(entries, wanted)]
    or problem.raise(recipe.where "hardware.gpu", format, wanted, table.concat(names, ", "),
      suggest.hint(wanted, names))
end

---@param gpu LocalDevice
---@return CatalogueEntry
function hardware.local_entry(gpu)
  for _, entry in ipairs(catalogue.entries) do
    if gpu.name:find(entry.driver_name) and gpu.memory_bytes >= entry.memory_mib * MIB then
      return entry
    end
  end
  -- The slowest that Ampere and later come in: 512 16-bit operations a processor a cycle, at 1.5 GHz.
  local tflops = gpu.processors * 512 * 1.5e-3
  return {
    name = gpu.name, capability = gpu.capability, memory_mib = gpu.memory_bytes // MIB,
    tflops = tflops, fp32_tflops = tflops / 4, gb_per_s = gpu.bytes_per_s / 1e9, link_gb_per_s = 11,
    reserve_mib = catalogue.CAUTIOUS_RESERVE_MIB,
  }
end

---@param recipe Recipe
---@param entry CatalogueEntry
---@param host_capacity_bytes? integer
---@return Device
local function gpu_device(recipe, entry, host_capacity_bytes)
  local exact, old = recipe.settings.precision == "fp32", entry.capability < AMPERE
  local flops = (exact and entry.fp32_tflops or entry.tflops) * 1e12
  local attention = exact and "fp32" or entry.capability == HOPPER and "hopper" or "portable"
  return {
    backend = "cuda",
    name = entry.name,
    measured = entry.measured or false,
    precision = exact and "fp32" or old and "fp16" or "bf16",
    least_capability = AMPERE,
    unsupported = old and TOO_OLD:format(entry.name) or nil,
    card_bytes = entry.memory_mib * MIB,
    capacity_bytes = math.min(entry.memory_mib * MIB, recipe.settings.hardware.memory or math.maxinteger),
    host_capacity_bytes = host_capacity_bytes,
    reserve_bytes = entry.reserve_mib * MIB,
    flops_per_s = flops * MATMUL_SHARE,
    attention_flops_per_s = flops * ATTENTION_SHARES[attention],
    bytes_per_s = entry.gb_per_s * 1e9 * BANDWIDTH_SHARE,
    link_bytes_per_s = entry.link_gb_per_s * 1e9,
    launch_s = 2.6e-6,
  }
end

---Its rates are those of two recent cores, whatever the machine, so that a plan's bytes are too.
---@param recipe Recipe
---@param capacity_bytes? integer
---@return Device
local function cpu_device(recipe, capacity_bytes)
  return {
    backend = "cpu",
    name = "CPU",
    measured = false,
    precision = recipe.settings.precision == "bf16" and "bf16" or "fp32",
    capacity_bytes = capacity_bytes,
    reserve_bytes = 128 * MIB,
    flops_per_s = 150e9,
    attention_flops_per_s = 60e9,
    bytes_per_s = 15e9,
    link_bytes_per_s = 10e9,
    launch_s = 2.6e-6,
  }
end

---@param recipe Recipe
---@param parameters integer the base model's
---@return Device
function hardware.resolve(recipe, parameters)
  local settings = recipe.settings.hardware
  if settings.kind == "gpus" then
    return gpu_device(recipe, named_entry(recipe), settings.host_memory)
  elseif settings.kind == "cpu" then
    return cpu_device(recipe, settings.memory)
  end
  local gpu, installed_bytes = devices.gpu(), devices.cpu().memory_bytes // GIB * GIB
  if gpu then
    return gpu_device(recipe, hardware.local_entry(gpu), installed_bytes * 3 // 4)
  elseif parameters > MAX_LOCAL_CPU_PARAMETERS then
    local format = "this machine has no GPU that qlc can use, and the model has %.1f billion parameters; "
      .. 'name where it will run, as in hardware = gpus { "H100" } or hardware = cpu {}'
    problem.raise(recipe.where "hardware", format, parameters / 1e9)
  end
  return cpu_device(recipe, installed_bytes)
end

return hardware
