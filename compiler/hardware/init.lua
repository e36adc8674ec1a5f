-- Turns a recipe's hardware and precision into the device that the plan is made for.
local cards = require "hardware.cards"
local machine = require "hardware.machine"
local problem = require "host.problem"
local with = require "host.with"

local hardware = {}

local MIB = 1 << 20
local MAX_LOCAL_CPU_PARAMETERS = 1000000000
local VOLTA, AMPERE, ADA, HOPPER = 70, 80, 89, 90
local LEAST_CAPABILITIES = { bf16 = AMPERE, fp8 = ADA }

-- What the H100 sustains, as a share of its data sheet. Other cards run the portable attention kernels.
local MATMUL_SHARE, BANDWIDTH_SHARE = 0.71, 0.92
local ATTENTION_SHARES = { hopper = 0.51, portable = 0.27, fp32 = 0.05 }
local LOAD_SHARE = 0.5 -- of the link to the host

local USUAL_PER_NODE = 8
local SHARED_LINK_SHARE = 0.5 -- in a node of more than two cards, pairs of them share a link to the host
-- NCCL's own memory, for the first communicator and for each further one.
local NCCL_BYTES, NCCL_GROUP_BYTES = 600 * MIB, 600 * MIB
-- For a peer over NVLink, in 8 channels. NCCL's issue 1685 reports 14.6 MiB a channel on H100s.
local NCCL_PEER_BYTES = 120 * MIB

---@class Device
---@field backend "cuda"|"cpu"
---@field name string
---@field measured boolean
---@field given? table where it departs from our catalogue, which `qlrun --probe` keeps
---@field precision "bf16"|"fp16"|"fp32"|"fp8"
---@field least_capability? integer
---@field hopper_kernels? true whether it runs those that only Hopper has
---@field card_bytes? integer what the GPU has, whatever the cap
---@field capacity_bytes? integer absent when there is no limit
---@field host_capacity_bytes? integer
---@field spare_host_bytes? integer that a rank may take on the host for any gain at all
---@field reserve_bytes integer what the process takes beside its arena
---@field flops_per_s number
---@field attention_flops_per_s number
---@field bytes_per_s number
---@field link_bytes_per_s number
---@field launch_s number
---@field open_s number to start its libraries
---@field pin_bytes_per_s number
---@field load_bytes_per_s number of a checkpoint in the page cache, quantizing included
---@field count integer
---@field gpus? integer[] the ranks' among the visible ones, unless they are the first
---@field per_node integer
---@field peer_bytes_per_s number between two in a node
---@field network_bytes_per_s number between nodes, for each device
---@field message_s number that a collective takes beyond the time of its bytes
---@field transport_bytes integer that a rank takes to reach the others
---@field group_bytes integer for each group of ranks but the whole
---@field peer_bytes integer for each rank of its node in an all_to_all

---@param settings table the recipe's hardware
---@return integer per_node the most up to eight that leaves every node equally full, unless it is given
local function per_node_of(settings)
  local count = settings.count or 1
  local per_node = math.min(count, settings.per_node or USUAL_PER_NODE)
  while count % per_node ~= 0 do
    per_node = per_node - 1
  end
  return per_node
end

---@param recipe Recipe
---@param entry CatalogueEntry
---@return "bf16"|"fp16"|"fp32"|"fp8"
local function gpu_precision(recipe, entry)
  local asked, has_bf16 = recipe.settings.precision, entry.capability >= AMPERE
  if entry.capability < VOLTA then
    problem.raise(recipe.where "hardware", "the %s is older than the V100, and has no kernels", entry.name)
  elseif asked == "bf16" and not has_bf16 then
    local format = 'the %s is older than Ampere and has no bf16; use "fp16", or leave precision out'
    problem.raise(recipe.where "precision", format, entry.name)
  elseif asked == "fp8" and entry.capability < ADA then
    local format = '"fp8" needs an Ada GPU or a later one, and the %s is older; leave precision out'
    problem.raise(recipe.where "precision", format, entry.name)
  end
  return asked ~= "auto" and asked or has_bf16 and "bf16" or "fp16"
end

---@param recipe Recipe
---@param entry CatalogueEntry
---@param settings table its hardware
---@return Device
local function gpu_device(recipe, entry, settings)
  local precision = gpu_precision(recipe, entry)
  local exact = precision == "fp32"
  local per_node = per_node_of(settings)
  local flops = (exact and entry.fp32_tflops or entry.tflops) * 1e12
  local attention = exact and "fp32" or entry.capability == HOPPER and "hopper" or "portable"
  return {
    backend = "cuda",
    name = entry.name,
    measured = entry.measured or false,
    given = cards.given(entry),
    precision = precision,
    least_capability = LEAST_CAPABILITIES[precision] or VOLTA,
    card_bytes = entry.memory_mib * MIB,
    capacity_bytes = math.min(entry.memory_mib * MIB, settings.memory or math.maxinteger),
    host_capacity_bytes = settings.host_memory,
    spare_host_bytes = entry.spare_host_mib * MIB,
    reserve_bytes = entry.reserve_mib * MIB,
    flops_per_s = flops * MATMUL_SHARE,
    attention_flops_per_s = flops * ATTENTION_SHARES[attention],
    bytes_per_s = entry.gb_per_s * 1e9 * BANDWIDTH_SHARE,
    link_bytes_per_s = entry.link_gb_per_s * 1e9 * (per_node > 2 and SHARED_LINK_SHARE or 1),
    hopper_kernels = attention == "hopper" or nil,
    launch_s = 1.8e-6,
    open_s = 0.6,
    pin_bytes_per_s = 10e9,
    load_bytes_per_s = entry.link_gb_per_s * 1e9 * LOAD_SHARE,
    count = settings.count or 1,
    per_node = per_node,
    peer_bytes_per_s = entry.peer_gb_per_s * 1e9,
    network_bytes_per_s = entry.network_gb_per_s * 1e9,
    message_s = entry.message_us * 1e-6,
    transport_bytes = NCCL_BYTES,
    group_bytes = NCCL_GROUP_BYTES,
    peer_bytes = NCCL_PEER_BYTES,
  }
end

---Its rates are those of two recent cores, whatever the machine, so that a plan's bytes are too.
---@param recipe Recipe
---@param capacity_bytes? integer
---@return Device
local function cpu_device(recipe, capacity_bytes)
  local entry = cards.cpu(recipe)
  return {
    backend = "cpu",
    name = "CPU",
    measured = false,
    precision = recipe.settings.precision == "auto" and "fp32" or recipe.settings.precision,
    capacity_bytes = capacity_bytes,
    reserve_bytes = 128 * MIB,
    flops_per_s = 125e9,
    attention_flops_per_s = 50e9,
    bytes_per_s = 15e9,
    link_bytes_per_s = 10e9,
    launch_s = 2.6e-6,
    open_s = 0,
    pin_bytes_per_s = 1.5e9,
    load_bytes_per_s = 0.5e9,
    count = recipe.settings.hardware.count or 1,
    per_node = recipe.settings.hardware.count or 1,
    peer_bytes_per_s = entry.peer_gb_per_s * 1e9,
    network_bytes_per_s = entry.network_gb_per_s * 1e9,
    message_s = entry.message_us * 1e-6,
    transport_bytes = 64 * MIB,
    group_bytes = 0,
    peer_bytes = 0,
  }
end

---A pinned layout says how many of them to take.
---@param recipe Recipe
---@param gpus LocalDevice[]
---@return Device
local function local_gpus(recipe, gpus)
  local settings, pinned = recipe.settings.hardware, recipe.settings.parallel
  local product = type(pinned) == "table"
    and pinned.data * pinned.shard * pinned.context * pinned.expert * pinned.pipeline or nil
  local numbers = machine.usable(gpus, settings.count or product)
  if #numbers < (settings.count or 1) then
    problem.raise(recipe.where "hardware.count", "this machine has only %d to use", #numbers)
  end
  local host_bytes = settings.host_memory or machine.host_share(#numbers)
  local found = with(settings, { count = #numbers, per_node = #numbers, host_memory = host_bytes })
  local device = gpu_device(recipe, cards.installed(recipe, gpus[1]), found)
  device.gpus = numbers[#numbers] >= #numbers and numbers or nil
  return device
end

---@param recipe Recipe
---@param parameters integer the base model's
---@return Device
function hardware.resolve(recipe, parameters)
  local settings, place = recipe.settings.hardware, recipe.where "hardware"
  if settings.kind == "gpus" and settings.gpu ~= "local" then
    return gpu_device(recipe, cards.named(recipe), settings)
  elseif settings.kind == "cpu" then
    return cpu_device(recipe, settings.memory)
  end
  local gpus = machine.gpus(place, "write hardware = cpu {}")
  if gpus[1] then
    return local_gpus(recipe, gpus)
  elseif settings.kind == "gpus" then
    problem.raise(place, "this machine has no GPU that qlc can use")
  elseif parameters > MAX_LOCAL_CPU_PARAMETERS then
    local format = "this machine has no GPU that qlc can use, and the model has %.1f billion parameters; "
      .. 'name where it will run, as in hardware = gpus { "H100" } or hardware = cpu {}'
    problem.raise(place, format, parameters / 1e9)
  end
  return cpu_device(recipe, machine.memory_bytes())
end

return hardware
