-- The benchmark's main case: Llama-3.1-8B's shape, 4 x 2,048 tokens a step, within 38 GiB.
return recipe {
  model = model { "./llama-3.1-8b", weights = "random" },
  data = synthetic { examples = 36, length = 2048 },
  train = { global_batch = 4, optimizer = adamw { lr = 2e-5 } },
  hardware = gpus { "H100", memory = "38GiB" },
}
