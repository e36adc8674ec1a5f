-- One example of 131,072 tokens a step, on Llama-3.1-8B's shape, within 16 GiB.
return recipe {
  model = model { "../bench/llama-3.1-8b", weights = "random" },
  data = synthetic { examples = 8, length = 131072 },
  train = { global_batch = 1 },
  hardware = gpus { "H100", memory = "16GiB" },
}
