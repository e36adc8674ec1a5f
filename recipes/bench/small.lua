-- One example a step, in little more memory than the weights take.
return include("fast.lua"):with {
  data = synthetic { examples = 9, length = 2048 },
  train = { global_batch = 1 },
  hardware = gpus { "H100", memory = "6.1GiB" },
  execution = { stream_weights = false },
}
