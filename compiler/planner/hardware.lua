-- Turns a recipe's hardware and precision into the device that the plan is made for.
local catalogue = require "planner.catalogue"
local devices = require "native.devices"
local problem = require "frontend.problem"
local suggest = require "frontend.suggest"

local hardware = {}

local MIB, GIB = 1 << 20, 1 << 30
local MAX_LOCAL_CPU_PARAMETERS = 1000000000
local LEAST_CAPABILITY = 80

-- What the H100 sustains, as a share of its data sheet.
local MATMUL_SHARE, ATTENTION_SHARE, BANDWIDTH_SHARE = 0.70, 0.40, 0.80

---@class Device
---@field backend "cuda"|"cpu"
---@field name string
---@field precision "bf16"|"fp32"
---@field least_capability? integer
---@field capacity_bytes? integer absent when there is no limit
---@field reserve_bytes integer what the process takes beside its arena
---@field flops_per_s number
---@field attention_flops_per_s number
---@field bytes_per_s number
---@field launch_s number

---@param name string
---@return string
local function squeezed(name)
  return (name:upper():gsub("[%s_-]", ""))
end

---@param name string
---@param place string
---@return CatalogueEntry
local function named_entry(name, place)
  local names = {}
  for index, entry in ipairs(catalogue) do
    if squeezed(entry.name) == squeezed(name) or squeezed(entry.name:match "^[^-]*") == squeezed(name) then
      return entry
    end
    names[index] = entry.name
  end
  local format = "unknown GPU '%s' (the catalogue has %s)%s"
  return problem.raise(place, format, name, table.concat(names, ", "), suggest.hint(name, names))
end

---@param gpu LocalDevice
---@return CatalogueEntry
local function local_entry(gpu)
  for _, entry in ipairs(catalogue) do
    if gpu.name:find(entry.local_name) and gpu.memory_bytes >= entry.memory_mib * MIB then
      return entry
    end
  end
  -- A cautious 512 16-bit operations a processor a cycle, at 1.5 GHz.
  local tflops = gpu.processors * 512 * 1.5e-3
  return {
    name = gpu.name, local_name = gpu.name, capability = gpu.capability, memory_mib = gpu.memory_bytes // MIB,
    tflops = tflops, fp32_tflops = tflops / 4, gb_per_s = gpu.bytes_per_s / 1e9,
  }
end

---@param recipe Recipe
---@param entry CatalogueEntry
---@return Device
local function gpu_device(recipe, entry)
  if entry.capability < LEAST_CAPABILITY then
    local format = "the %s is older than Ampere, and this version has no kernels for it"
    problem.raise(recipe.where "hardware", format, entry.name)
  end
  local exact = recipe.settings.precision == "fp32"
  local flops = (exact and entry.fp32_tflops or entry.tflops) * 1e12
  return {
    backend = "cuda",
    name = entry.name,
    precision = exact and "fp32" or "bf16",
    least_capability = LEAST_CAPABILITY,
    capacity_bytes = math.min(entry.memory_mib * MIB, recipe.settings.hardware.memory or math.maxinteger),
    reserve_bytes = 768 * MIB,
    flops_per_s = flops * MATMUL_SHARE,
    attention_flops_per_s = flops * (exact and 0.05 or ATTENTION_SHARE),
    bytes_per_s = entry.gb_per_s * 1e9 * BANDWIDTH_SHARE,
    launch_s = 2e-6,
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
    precision = recipe.settings.precision == "bf16" and "bf16" or "fp32",
    capacity_bytes = capacity_bytes,
    reserve_bytes = 128 * MIB,
    flops_per_s = 150e9,
    attention_flops_per_s = 60e9,
    bytes_per_s = 15e9,
    launch_s = 2e-6,
  }
end

---@param recipe Recipe
---@param parameters integer the base model's
---@return Device
function hardware.resolve(recipe, parameters)
  local settings, place = recipe.settings.hardware, recipe.where "hardware"
  if settings.kind == "gpus" then
    return gpu_device(recipe, named_entry(settings.gpu, recipe.where "hardware.gpu"))
  elseif settings.kind == "cpu" then
    return cpu_device(recipe, settings.memory)
  end
  local gpu = devices.gpu()
  if gpu then
    return gpu_device(recipe, local_entry(gpu))
  elseif parameters > MAX_LOCAL_CPU_PARAMETERS then
    local format = "this machine has no GPU that qlc can use, and the model has %.1f billion parameters; "
      .. 'name where it will run, as in hardware = gpus { "H100" } or hardware = cpu {}'
    problem.raise(place, format, parameters / 1e9)
  end
  return cpu_device(recipe, devices.cpu().memory_bytes // GIB * GIB)
end

return hardware
