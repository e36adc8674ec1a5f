---@meta native.reader
-- compiler/data/lua_reader.c

---@class Reader
---@field advance fun(self: self): integer?
---@field decode fun(self: self): table

---@class NativeReader
---@field open fun(path: string): Reader
local reader = {}

return reader
