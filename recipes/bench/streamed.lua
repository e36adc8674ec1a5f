-- The main case in less memory than the weights take: they stay on the host.
return include("fast.lua"):with {
  hardware = gpus { "H100", memory = "4GiB" },
  execution = { stream_weights = true },
}
