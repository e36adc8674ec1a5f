-- One example of 32,768 tokens a step.
return include("fast.lua"):with {
  data = synthetic { examples = 9, length = 32768 },
  train = { global_batch = 1 },
  hardware = gpus { "H100", memory = "15.8GiB" },
}
