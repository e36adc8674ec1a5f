---@meta native.safetensors
-- compiler/frontend/lua_safetensors.c

---@class NativeSafetensors
---@field describe fun(path: string): { name: string, rows: integer, columns: integer }[], string
local safetensors = {}

return safetensors
