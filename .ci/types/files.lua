---@meta native.files
-- compiler/host/lua_files.c

---@class NativeFiles
---@field exists fun(path: string): boolean
---@field is_folder fun(path: string): boolean
---@field read fun(path: string, limit_bytes: integer): string
---@field write fun(path: string, contents: string)
---@field create_folder fun(path: string)
---@field list fun(folder: string): string[]
---@field matches fun(pattern: string, name: string): boolean
---@field status fun(path: string): integer?, integer?
---@field make_private fun(path: string, create?: boolean): boolean?
---@field touch fun(path: string): boolean?
---@field hash fun(path: string): string
---@field damage fun(folder: string, last_file: string): string?
---@field unique_folder fun(prefix: string): string
---@field remove_tree fun(path: string)
---@field sync fun(file: file*): boolean?, string?
---@field truncate fun(file: file*, bytes: integer): boolean?, string?
---@field folder fun(path: string): string
---@field join fun(folder: string, path: string): string
---@field absolute fun(path: string): string
---@field relative fun(path: string, from_folder: string): string
---@field is_outside fun(path: string, folder: string): boolean
---@field is_plan fun(path: string): boolean
local files = {}

return files
