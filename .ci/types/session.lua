---@meta native.session
-- compiler/serve/lua_session.c

---@class Session
---@field free_bytes fun(self: self): integer
---@field add_source fun(self: self, name: string, path: string)
---@field rename fun(self: self, stored: string, module: string)
---@field check_tie fun(self: self, head: string, embeddings: string)
---@field load fun(self: self, graph: Graph, paused?: boolean)
---@field advance fun(self: self)
---@field reference fun(self: self, tokens_path: string): string
---@field evaluate fun(self: self, path: string, reference: string?, first: integer, stop: integer): Metric[]
---@field generate fun(self: self, prompts: Prompt[], how: Generation, observe: TokenObserver): boolean finite

---@alias Prompt { ids: integer[], max_new_tokens: integer }
---@alias Generation { stops: integer[], seed: integer?, converses: boolean? }
---@alias TokenObserver fun(prompt: integer, token: integer, finish: "stop"|"length"|nil, ...: number)

---@alias Metric { name: string, value: number }

---@class NativeSession
---@field open fun(gpu: boolean): Session
---@field needs_reference fun(graph: Graph): boolean
local session = {}

return session
