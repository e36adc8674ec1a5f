---@meta native.graph
-- compiler/graph/lua_graph.c and lua_plan.c

---@class Counts
---@field tokens integer
---@field targets integer
---@field segments integer
---@field examples integer

---@class Value
---@field buffer integer
---@field count string what its rows follow: "fixed", or a key of Counts
---@field rows integer
---@field columns integer
---@field dtype string
---@field first_column? integer it stands for `columns` of its buffer, from this one on
---@field repeated? boolean its buffer's one row stands for every row of the count
---@field module? string of a weight
---@field bias? Value of a head
---@field scale? number of a head's input
---@field path? string of a head that is not lm_head
---@field cap? number of a head's logits

---@alias Role "norm"|"embedding"|"head"|"linear"|"bias"|"other" of a parameter
---@alias Inspection "checked"|"trial"|"dumped"

---@class SavedValue what one instruction leaves for the backward pass
---@field buffers integer[]
---@field token_bytes number
---@field recompute_s? number absent if it cannot be made again
---@field dequantize_s number of that

---@class MemoryPrices of some regions
---@field parameter_bytes number with their gradients and moments
---@field weight_bytes number of those, that could be kept on the host
---@field table_bytes number of those, in frozen tables of embeddings
---@field table_token_bytes number

---@class LayerPrices: MemoryPrices of one micro-batch
---@field forward_s number
---@field backward_s number
---@field crossing_token_bytes number that a pipeline would send on after it
---@field saved SavedValue[]
---@field restored_token_bytes? number that the backward pass writes again, and that could be saved too
---@field reads_codes? true whether some matmul dequantizes its own weights
---@field hidden_s number that dequantizing ahead saves; already taken off forward_s and backward_s
---@field restore_s? number
---@field dequantize_s? number that keeping its weights dequantized spares
---@field hidden_dequantize_s? number likewise, of hidden_s
---@field dequantized_bytes? number and adds
---@field has_experts? true
---@field teaches? true it is a teacher's, which sampling never reads
---@field mixed_token_bytes number that its experts sum, in both passes; as many go to them
---@field divided_parameters? number trained, in this rank's share of its experts
---@field signature? string equal for layers that cost the same

---@class Prices
---@field layers LayerPrices[]
---@field head_s number
---@field other_s number the rest of a micro-batch
---@field update_s number
---@field reference_s? number of a micro-batch, before step 1
---@field persistent_bytes number
---@field optimizer_bytes number of those
---@field input MemoryPrices before the layers
---@field output MemoryPrices after them
---@field gradient_buckets number in which gradients are summed over replicas

---@class SamplingPrices
---@field cache_bytes integer
---@field streamed_bytes integer in each pass
---@field prefill_s number of a full pass
---@field decode_s number likewise

---@class Graph
---@field open fun(self: Graph, kind: "layer"|"output"|"head"|"loss")
---@field model fun(self: Graph, source: string, prefix: string, stored: string)
---@field enter fun(self: Graph, module: string)
---@field compute fun(self: Graph): string
---@field temporary fun(self: Graph, dtype: string, count: string, columns: integer): Value
---@field count fun(self: Graph, name: string, base: string, factor: integer)
---@field feed fun(self: Graph, name: string, dtype?: string, count?: string, columns?: integer): Value
---@field parameter fun(self: Graph, name: string, role: Role, ...: any): Value
---@field embeddings fun(self: Graph, weight: Value)
---@field discard fun(self: Graph, weight: Value)
---@field linear fun(self: Graph, x: Value, weight: Value, bias: Value?, offsets: Value?): Value
---@field stored_in fun(self: Graph, weight: Value, experts: integer?, ...: string)
---@field emit fun(self: Graph, op: string, fields: table)
---@field output fun(self: Graph, name: string, value: Value, divisor?: Value)
---@field step_sum fun(self: Graph, value: Value): Value
---@field seed_for fun(self: Graph, name: string): integer
---@field reference fun(self: Graph, value: Value): Value
---@field derive fun(self: Graph, learning: table, mode: Inspection?): string
---@field lower fun(self: Graph, choices: Choices, mode: Inspection?): Graph, string
---@field place fun(self: Graph, choices: Choices)
---@field memory fun(self: Graph): table<string, integer>, table<string, integer>
---@field saved_bytes fun(self: Graph, members: integer): integer
---@field price fun(self: Graph, load: Load, device: Device, links: table<string, Link>): Prices
---@field price_sampling fun(self: Graph, load: Load, device: Device): SamplingPrices
---@field listing fun(self: Graph, full: boolean?): string
---@field groups fun(self: Graph): string[]
---@field evaluated fun(self: Graph): string[]
---@field release fun(self: Graph)

---@class NativeGraph
---@field MAX_HEAD_SIZE integer
---@field MAX_STATE_SIZE integer
---@field MAX_TAPS integer
---@field MAX_EXPERTS integer
---@field new fun(capacity: Counts, compute: string, stored: string, seed: integer): Graph
---@field encode_plan fun(manifest: table, programs: Graph[]): string
---@field read_plan fun(path: string): table, Graph[]
local graph = {}

return graph
