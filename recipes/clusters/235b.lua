-- Qwen3-235B-A22B's shape on one node, with adapters on its experts too.
return recipe {
  model = model { "./qwen3-235b-a22b", weights = "random" },
  data = synthetic { examples = 1024, length = 2048 },
  train = { global_batch = 64 },
  hardware = gpus { "H100", count = 8 },
}
