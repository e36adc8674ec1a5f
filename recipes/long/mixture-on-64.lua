-- Eight examples of 262,144 tokens a step, on Qwen3.5-35B-A3B's shape and eight nodes.
return recipe {
  model = model { "./qwen3.5-35b-a3b", weights = "random" },
  data = synthetic { examples = 64, length = 262144 },
  train = { global_batch = 8 },
  hardware = gpus { "H100", count = 64, per_node = 8 },
}
