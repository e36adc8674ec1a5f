-- The mean, the extremes and the sample deviation of some numbers.
local statistics = {}

---@class Statistics all nil without a number
---@field mean number
---@field min number
---@field max number
---@field deviation? number it takes two

---Equal numbers have exactly their own value as their mean, whatever adding them up would round to.
---@generic T
---@param items T[]
---@param value_of fun(item: T): number? nil leaves the item out
---@return Statistics
function statistics.of(items, value_of)
  local values, sum, squares = {}, 0.0, 0.0
  for _, item in ipairs(items) do
    values[#values + 1] = value_of(item)
  end
  local least, most = values[1], values[1]
  for _, value in ipairs(values) do
    sum, least, most = sum + value, math.min(least, value), math.max(most, value)
  end
  local mean = least ~= most and sum / #values or least
  for _, value in ipairs(values) do
    squares = squares + (value - mean) ^ 2
  end
  local deviation = values[2] and math.sqrt(squares / (#values - 1))
  return { mean = mean, min = least, max = most, deviation = deviation }
end

return statistics
