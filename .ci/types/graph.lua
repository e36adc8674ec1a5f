---@meta native.graph
-- compiler/frontend/lua_graph.c and lua_plan.c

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

---@class Graph
---@field enter fun(self: Graph, layer: integer?, module: string)
---@field temporary fun(self: Graph, dtype: string, count: string, columns: integer): Value
---@field feed fun(self: Graph, name: string): Value
---@field weight fun(self: Graph, name: string, rows: integer, columns: integer, ...: any): Value
---@field emit fun(self: Graph, op: string, fields: table)
---@field output fun(self: Graph, name: string, value: Value)
---@field lower fun(self: Graph, learning: table, choices: table, with_dumps: boolean?): string
---@field memory fun(self: Graph): table<string, integer>, table<string, integer>
---@field step_seconds fun(self: Graph, load: table, speeds: table): number
---@field listing fun(self: Graph, full: boolean?): string
---@field encode fun(self: Graph, manifest: table): string
---@field release fun(self: Graph)

---@class NativeGraph
---@field new fun(capacity: Counts, compute: string, stored: string, seed: integer): Graph
---@field read_plan fun(path: string): table, Graph
---@field is_plan fun(path: string): boolean
local graph = {}

return graph
