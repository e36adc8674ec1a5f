-- The GPUs that a recipe can name. The first of each family is its smallest, and a bare name means that one.
-- docs/reference/planner.md explains the fields, and how a JSON file adds entries.

---@class CatalogueEntry
---@field name string
---@field driver_name? string a Lua pattern for what the driver calls it
---@field capability integer
---@field memory_mib integer what CUDA can use
---@field tflops number the data sheet's: dense, 16 bits, with fp32 sums
---@field fp32_tflops number
---@field gb_per_s number the data sheet's
---@field link_gb_per_s number sustained, to or from pinned host memory
---@field peer_gb_per_s number what NCCL sustains each way between two cards of a usual node
---@field network_gb_per_s number the same between nodes, for each card
---@field message_us number that a collective takes beyond the time of its bytes
---@field reserve_mib integer for the context, the libraries and the kernels' code
---@field spare_host_mib integer the host memory that a usual machine with this card can spare for it
---@field measured? boolean

-- For what is not known of a card.
local CAUTIOUS = {
  reserve_mib = 768, peer_gb_per_s = 8, network_gb_per_s = 1, message_us = 30, spare_host_mib = 8 << 10,
}
-- Cards that come in servers with terabytes of host memory are those with NVLink.
local SERVER_PEER_GB_PER_S, SERVER_SPARE_HOST_MIB = 200, 128 << 10

local FIELDS = {
  "name", "driver_name", "capability", "memory_mib", "tflops", "fp32_tflops", "gb_per_s",
  "link_gb_per_s", "peer_gb_per_s", "network_gb_per_s",
}

-- Memory is the least that users' logs show CUDA giving: it varies with the driver, and ECC takes a sixteenth
-- of an A6000. Speeds are those of a card's slowest edition.
local ROWS = {
  { "T4",           "T4$",          75,  14900,  65,   8.1,  320,  6,  5,   1 },
  { "V100-16GB",    "V100.*16GB",   70,  16140,  112,  14,   900,  11, 10,  3 },
  { "V100-32GB",    "V100.*32GB",   70,  32490,  112,  14,   900,  11, 10,  3 },
  { "A10",          "A10$",         86,  22480,  125,  31,   600,  12, 9,   3 },
  { "A10G",         "A10G$",        86,  22470,  70,   35,   600,  12, 9,   3 },
  { "L4",           "L4$",          89,  22470,  121,  30,   300,  12, 9,   3 },
  { "L40S",         "L40S$",        89,  45370,  362,  91,   864,  22, 18,  6 },
  { "A6000",        "RTX A6000$",   86,  45480,  155,  39,   768,  22, 18,  3 },
  { "A100-40GB",    "A100.*40GB",   80,  40320,  312,  19.5, 1555, 22, 220, 11 },
  { "A100-80GB",    "A100.*80GB",   80,  81030,  312,  19.5, 1935, 22, 220, 22 },
  { "H100",         "H100 80GB",    90,  80990,  989,  67,   3350, 40, 350, 44,
    measured = true, reserve_mib = 600 },
  { "H100-PCIe",    "H100 PCIe$",   90,  80990,  756,  51,   2000, 40, 20,  11 },
  { "H200",         "H200$",        90,  143070, 989,  67,   4800, 40, 350, 44 },
  { "B200",         " B200$",       100, 182600, 2250, 75,   7700, 40, 600, 44 },
  { "RTX 3060",     "RTX 3060$",    86,  11880,  25.5, 12.7, 360,  22, 8,   1 },
  { "RTX 3090",     "RTX 3090$",    86,  23960,  71,   35.6, 936,  22, 8,   1 },
  { "RTX 4080",     "RTX 4080$",    89,  15870,  97.5, 48.7, 717,  22, 10,  1 },
  { "RTX 4090",     "RTX 4090$",    89,  23960,  165,  82.6, 1008, 22, 10,  1 },
  { "RTX 5090",     "RTX 5090$",    120, 32050,  209,  104,  1792, 40, 20,  1 },
  { "RTX PRO 6000", "RTX PRO 6000", 120, 97240,  439,  110,  1597, 40, 20,  3 },
}

---@type CatalogueEntry[]
local entries = {}
for index, row in ipairs(ROWS) do
  ---@type table<string, any>
  local entry = { measured = row.measured, reserve_mib = row.reserve_mib or CAUTIOUS.reserve_mib }
  for column, field in ipairs(FIELDS) do
    entry[field] = row[column]
  end
  local in_server = entry.peer_gb_per_s >= SERVER_PEER_GB_PER_S
  entry.spare_host_mib = in_server and SERVER_SPARE_HOST_MIB or CAUTIOUS.spare_host_mib
  entry.message_us = CAUTIOUS.message_us
  entries[index] = entry
end

return { entries = entries, CAUTIOUS = CAUTIOUS }
