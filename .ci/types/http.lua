---@meta native.http
-- compiler/hub/lua_http.c

---@alias HttpResponse { status: integer, headers: table<string, string>, location: string? }
---@alias HttpSink fun(bytes: string, response: HttpResponse)

---@class NativeHttp
---@field request fun(url: string, headers: string[], timeout_s: integer, sink?: HttpSink): HttpResponse?, any
local http = {}

return http
