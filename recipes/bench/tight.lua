-- The main case in under a third of the memory.
return include("fast.lua"):with {
  hardware = gpus { "H100", memory = "11.7GiB" },
}
