---@meta native.tokens
-- compiler/data/lua_tokens.c

---@class TokensWriter
---@field append fun(self: self, ids: string, labels: string, lengths?: table, fields?: table, note?: string)
---@field ids fun(self: self): integer[]
---@field finish fun(self: self, train: integer[], eval: integer[]): string

---@class SplitSize
---@field examples integer
---@field all_examples integer of both splits
---@field tokens integer
---@field targets integer
---@field longest integer

---@class NativeTokens
---@field IGNORED integer
---@field create fun(path: string?, loss: Loss, data_paths?: string[]): TokensWriter
---@field read_hash fun(path: string): string
---@field read fun(path: string, split: "train"|"eval", limit: integer): Example[], SplitSize
---@field pack fun(list: integer[]): string
---@field unpack fun(packed: string): integer[]
---@field count_targets fun(packed_labels: string): integer
---@field prompt_length fun(packed_labels: string): integer
---@field compress fun(text: string): string
---@field expand fun(stored: string): string
---@field shuffle fun(list: integer[], seed: integer)
---@field random_ids fun(seed: integer, example: integer, length: integer, vocabulary: integer): integer[]
local tokens = {}

return tokens
