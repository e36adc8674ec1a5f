-- HTML and SVG from templates whose every value is escaped.
local ENTITIES = { ["&"] = "&amp;", ["<"] = "&lt;", [">"] = "&gt;", ['"'] = "&quot;", ["'"] = "&#39;" }

---@class Markup
---@field private parts string[]
local Markup = {}
Markup.__index = Markup

---Adds a line. Floats are rounded to a tenth, which is finer than a picture shows.
---@param template string with a %s for each value
---@param ... string|number
function Markup:add(template, ...)
  local values = { ... }
  for index, value in ipairs(values) do
    values[index] = math.type(value) == "float" and ("%.1f"):format(value):gsub("%.0$", "")
      or tostring(value):gsub("[&<>\"']", ENTITIES)
  end
  table.insert(self.parts, #values > 0 and template:format(table.unpack(values)) or template)
end

---@return string
function Markup:text()
  return table.concat(self.parts, "\n") .. "\n"
end

---@return Markup
return function()
  return setmetatable({ parts = {} }, Markup)
end
