-- One example of 1,048,576 tokens a step, on two of Llama-3.1-8B's layers and one card.
return include("128k.lua"):with {
  model = model { "./llama-two-layers", weights = "random" },
  data = synthetic { examples = 8, length = 1048576 },
  hardware = gpus { "H100" },
}
