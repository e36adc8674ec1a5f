-- The GPUs that a recipe can name. The first of each family is its smallest, and a bare name means that one.
--
-- memory_mib is what CUDA can use. tflops are dense 16-bit with fp32 sums, and like gb_per_s they are the
-- data sheet's; hardware.lua scales them to what kernels sustain. local_name is a pattern for the name
-- that the driver reports.

---@class CatalogueEntry
---@field name string
---@field local_name string
---@field capability integer
---@field memory_mib integer
---@field tflops number
---@field fp32_tflops number
---@field gb_per_s number

---@type CatalogueEntry[]
local catalogue = {}

for index, row in ipairs {
  -- name         driver's name  capability  MiB    16-bit  fp32  GB/s
  { "T4",         "T4$",         75,         14900,  65,    8.1,  320 },
  { "V100-16GB",  "V100.*16GB",  70,         16140,  112,   14,   900 },
  { "V100-32GB",  "V100.*32GB",  70,         32490,  112,   14,   900 },
  { "A10",        "A10$",        86,         22480,  125,   31,   600 },
  { "L4",         "L4$",         89,         22470,  121,   30,   300 },
  { "L40S",       "L40S$",       89,         45370,  362,   91,   864 },
  { "A6000",      "RTX A6000$",  86,         48530,  155,   39,   768 },
  { "A100-40GB",  "A100.*40GB",  80,         40320,  312,   19.5, 1555 },
  { "A100-80GB",  "A100.*80GB",  80,         81030,  312,   19.5, 1935 },
  { "H100",       "H100 80GB",   90,         80990,  989,   67,   3350 },
  { "H200",       "H200$",       90,         143070, 989,   67,   4800 },
  { "RTX 3090",   "RTX 3090$",   86,         24120,  71,    35.6, 936 },
  { "RTX 4090",   "RTX 4090$",   89,         24080,  165,   82.6, 1008 },
  { "RTX 5090",   "RTX 5090$",   120,        32100,  209,   104,  1792 },
} do
  catalogue[index] = {
    name = row[1], local_name = row[2], capability = row[3], memory_mib = row[4],
    tflops = row[5], fp32_tflops = row[6], gb_per_s = row[7],
  }
end

return catalogue
