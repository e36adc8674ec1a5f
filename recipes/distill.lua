-- A 32B teacher and a 4B student on one consumer card. The planner streams what does not fit of the teacher.
-- Copy it, and name your own rows. With weights = "random" in both models, it rehearses without their files.
return recipe {
  model    = model "Qwen/Qwen3-4B",
  loss     = distill { teacher = model "Qwen/Qwen3-32B" },
  data     = dataset { "demo.jsonl", holdout = 12 },
  train    = { global_batch = 16, schedule = cosine { warmup = "3%" } },
  hardware = gpus "RTX 4090",
}
