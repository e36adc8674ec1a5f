-- The same step within 16 GiB, where the answers come in waves.
return include("grpo.lua"):with {
  hardware = gpus { "H100", memory = "16GiB" },
}
