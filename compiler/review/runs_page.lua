-- The page of qlc report: a row for each run, and a chart for each metric with all the runs on it.
local add_samples = require "review.samples"
local document = require "review.document"
local draw_chart = require "review.chart"
local size = require("plan.summary").size

-- Okabe and Ito's, as in the page of a plan. Further runs go round the colour wheel by the golden angle.
local PALETTE = { "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000" }
local GIB, MIB = 1 << 30, 1 << 20
local NONE = "–"

local STYLE = [[
h3 { font-size: 1em; margin: .8em 0 0 }
table { width: 100%; margin-top: 1em; font-variant-numeric: tabular-nums }
th, td { padding-right: 1em; border-bottom: 1px solid #e4e4e4 }
th { min-width: 0 }
td + td, th + th { white-space: nowrap; text-align: right }
td + td { color: inherit }
td.legend { min-width: 11em }
small { display: block; color: #666 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(100%, 420px), 1fr)); gap: 0 2em }
.grid { stroke: #e4e4e4 }
.line { fill: none; stroke: currentColor; stroke-width: 1.5; stroke-linejoin: round }
.dashed { stroke-dasharray: 6 4 }
.dots { stroke-dasharray: 1.5 3 }
.band { opacity: .15 }
g:hover .line { stroke-width: 3 }]]

---@class ChartKind: Scale
---@field title string
---@field solid? string with `dashed` and `dots`, the metric that is drawn in that way
---@field dashed? string
---@field dots? string

---@param series? Series
---@param choose fun(a: number, b: number): number
---@return number?
local function extreme(series, choose)
  local found
  for _, value in ipairs(series and series.values or {}) do
    found = choose(found or value, value)
  end
  return found
end

---@param runs Run[]
---@return ChartKind[]
local function main_charts(runs)
  local most = 0
  for _, run in ipairs(runs) do
    most = math.max(most, extreme(run.series.device_bytes, math.max) or 0)
  end
  return {
    { title = "Reward", solid = "reward", dots = "eval_reward" },
    { title = "Loss", solid = "loss" },
    { title = "Evaluation loss", dots = "eval_loss" },
    { title = "Learning rate", solid = "learning_rate", from_zero = true },
    { title = "Gradient norm", solid = "grad_norm", from_zero = true },
    { title = "Speed, in tokens a second", solid = "tokens_per_s", from_zero = true },
    {
      title = ("Memory in %s: measured, and planned (dashed)"):format(most >= GIB and "GiB" or "MiB"),
      solid = "device_bytes", dashed = "planned_bytes", from_zero = true, unit = most >= GIB and GIB or MIB,
    },
  }
end

---A loss names its own metrics, so every one that has no chart yet gets one.
---@param runs Run[]
---@param charted ChartKind[]
---@return ChartKind[]
local function other_charts(runs, charted)
  local taken, charts = { tokens = true }, {}
  for _, kind in ipairs(charted) do
    taken[kind.solid or kind.dots], taken[kind.dashed or ""] = true, true
  end
  for _, run in ipairs(runs) do
    for _, metric in ipairs(run.metrics) do
      local name = metric:match "^eval_(.+)" or metric
      if not taken[name] then
        taken[name], charts[#charts + 1] = true, { title = name, solid = name, dots = "eval_" .. name }
      end
    end
  end
  return charts
end

---@param page Markup
---@param runs Run[]
---@param charts ChartKind[]
local function add_charts(page, runs, charts)
  page:add '<div class="charts">'
  for _, kind in ipairs(charts) do
    local curves, last_step = {}, 0
    for number, run in ipairs(runs) do
      for _, style in ipairs { "solid", "dashed", "dots" } do
        local series = run.series[kind[style]]
        if series then
          local title = ("%s: %s"):format(run.name, kind[style])
          curves[#curves + 1] = { series = series, class = "run" .. number, style = style, title = title }
          last_step = math.max(last_step, run.last_step)
        end
      end
    end
    if curves[1] then
      draw_chart(page, kind.title, curves, kind, last_step)
    end
  end
  page:add "</div>"
end

---@param series? Series
---@return string
local function first_and_last(series)
  return series and ("%#.4g → %#.4g"):format(series.values[1], series.values[#series.values]) or NONE
end

---@param series? Series
---@return string
local function median(series)
  local sorted = series and table.move(series.values, 1, #series.values, 1, {}) or {}
  table.sort(sorted)
  return series and ("%.0f"):format(sorted[#sorted // 2 + 1]) or NONE
end

---@param series? Series
---@return string
local function peak(series)
  return series and size(extreme(series, math.max) --[[@as integer]]) or NONE
end

---@param page Markup
---@param runs Run[]
local function add_table(page, runs)
  page:add "<figure>\n<table>\n<tr><th>Run</th><th>Steps</th><th>Loss</th><th>Evaluation loss</th>"
  page:add "<th>Tokens/s</th><th>Measured</th><th>Planned</th><th>Learning fingerprint</th></tr>"
  for number, run in ipairs(runs) do
    local series, remark = run.series, run.random_weights and " (random weights)" or ""
    page:add('<tr><td class="legend"><i class="run%s"></i>%s%s', number, run.name, remark)
    page:add(run.name == run.folder and "</td>" or "<small>%s</small></td>", run.folder)
    for _, cell in ipairs {
      run.last_step .. (run.best and ", best at " .. run.best.step or run.finished and "" or " so far"),
      first_and_last(series.loss),
      first_and_last(series.eval_loss), median(series.tokens_per_s), peak(series.device_bytes),
      peak(series.planned_bytes), run.fingerprint or NONE,
    } do
      page:add("<td>%s</td>", cell)
    end
    page:add "</tr>"
  end
  page:add "</table>\n<p>Losses are the first and the last, speed is the median, and memory is the peak of"
  page:add "the fullest rank. Charts run by step. In a long run, a line is the mean of neighbouring steps,"
  page:add "and its band their range. Dots are evaluations.</p>\n</figure>"
end

---@param runs Run[]
---@return string
return function(runs)
  local colours = {}
  for number = 1, #runs do
    colours[number] = { "run" .. number, PALETTE[number] or ("hsl(%d 65%% 42%%)"):format(number * 137 % 360) }
  end
  return document(#runs == 1 and runs[1].name or #runs .. " runs", STYLE, colours, function(page)
    local charts = main_charts(runs)
    local others = other_charts(runs, charts)
    add_table(page, runs)
    add_charts(page, runs, charts)
    add_samples(page, runs)
    if others[1] then
      page:add "<h2>Other metrics</h2>"
      add_charts(page, runs, others)
    end
  end)
end
