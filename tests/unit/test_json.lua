local check = ...
local json = require "native.json"

local cases = {}

function cases.round_trip_keeps_order_null_and_number_kinds()
  local text = '{"z":1,"a":[null,1.0,0.1,"é/"],"empty":{},"none":[]}'
  check.equal(json.encode(json.decode(text)), text)
end

function cases.plain_tables_are_written_with_sorted_keys()
  check.equal(json.encode { b = { 1, 2 }, a = true }, '{"a":true,"b":[1,2]}')
end

function cases.added_keys_follow_the_recorded_ones()
  local object = json.decode '{"z":1,"y":2,"x":3}'
  object.y, object.a = nil, 4
  check.equal(json.keys(object), { "z", "x", "a" })
end

function cases.a_mistake_has_its_place()
  check.equal(select(2, json.decode '{"a": 1} x'), "invalid JSON at column 10: unexpected character")
  check.equal(select(2, json.decode '{\n"a": '), "invalid JSON at line 2, column 6: unexpected end of data")
end

return cases
