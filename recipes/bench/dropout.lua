-- The main case with the adapter's dropout on.
return include("fast.lua"):with {
  adapters = { lora { dropout = 0.1 } },
}
