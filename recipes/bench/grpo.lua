-- A GRPO step of 32 prompts of 512 tokens, with 8 answers of 256 to each. Synthetic answers never end early.
return include("fast.lua"):with {
  loss = grpo { rewards = { reward { "odd", score = function(answer) return #answer % 2 end } } },
  data = synthetic { examples = 96, length = 512 },
  train = { global_batch = 32 },
  hardware = gpus { "H100", memory = "78GiB" },
}
