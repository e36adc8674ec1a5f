---@meta native.child
-- compiler/host/lua_child.c

---@class Child
---@field send fun(self: Child, text: string)
---@field read fun(self: Child, seconds: number, most_bytes: integer): string?, string?
---@field stop fun(self: Child, seconds?: number)

---@class NativeChild
---@field start fun(command: string): Child
local child = {}

return child
