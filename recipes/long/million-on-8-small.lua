-- million-on-8.lua with two layers and a 32nd of the tokens, so that one card can rehearse its ranks.
return include("million.lua"):with {
  data = synthetic { examples = 8, length = 32768 },
  hardware = gpus { "H100", count = 8, memory = "3.5GiB" },
  parallel = { context = 8 },
}
