-- Llama-3.1-70B's shape on one GPU, with the weights on the host.
return include("streamed.lua"):with {
  model = model { "./llama-3.1-70b", weights = "random" },
  hardware = gpus { "H100", memory = "12GiB" },
}
