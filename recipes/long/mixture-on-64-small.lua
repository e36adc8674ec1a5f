-- mixture-on-64.lua with fewer layers, experts, tokens and ranks, so that one card can rehearse them all.
return include("mixture-on-64.lua"):with {
  model = model { "./qwen3.5-four-layers", weights = "random" },
  data = synthetic { examples = 8, length = 8192 },
  train = { global_batch = 2 },
  hardware = gpus { "H100", count = 8, memory = "8GiB" },
  parallel = { data = 2, context = 4 },
  execution = { stream_weights = true },
}
