-- 235b.lua with fewer layers, experts, words and tokens, so that one card can rehearse all eight ranks.
return include("235b.lua"):with {
  model = model { "./qwen3-235b-two-layers", weights = "random" },
  data = synthetic { examples = 32, length = 512 },
  train = { global_batch = 8 },
  hardware = gpus { "H100", count = 8, memory = "5GiB" },
  parallel = { shard = 8 },
}
