-- One example of 1,048,576 tokens a step, on all of Llama-3.1-8B's shape and one node.
return include("128k.lua"):with {
  data = synthetic { examples = 8, length = 1048576 },
  hardware = gpus { "H100", count = 8, host_memory = "128GiB" },
}
