-- usage: lua_tool encode.lua TOKENIZER_JSON ADD_SPECIAL_TOKENS < a JSON list of texts
local json = require "native.json"

local path, add_special_tokens = ...
local tokenizer = require("native.tokenizer").open(path)
local report = { size = tokenizer:size(), special = {}, results = {} }
for id = 0, tokenizer:size() - 1 do
  report.special[#report.special + 1] = tokenizer:is_special(id) and id or nil
end
for index, text in ipairs(json.decode(io.read "a")) do
  local ids, starts, ends = tokenizer:encode(text, add_special_tokens == "true")
  report.results[index] = { ids = ids, starts = starts, ends = ends, decoded = tokenizer:decode(ids) }
end
io.write(json.encode(report))
