-- The explanation of a plan as one HTML page.
local document = require "review.document"
local draw_arena = require "review.picture"
local summaries = require "plan.summary"

-- From Okabe and Ito's palette, whose colours stay apart for colour-blind readers.
local COLOURS = {
  { "weights", "#56b4e9" }, { "adapters", "#009e73" }, { "optimizer", "#cc79a7" },
  { "activations", "#e69f00" }, { "scratch", "#0072b2" },
}

local STYLE = [[
.sizes th + td { text-align: right; font-variant-numeric: tabular-nums }
svg { min-width: 720px }
.outlined { stroke: #fff; stroke-width: .3 }
.thin { shape-rendering: crispEdges }
rect:hover:not(.free) { stroke: #000; stroke-width: 1 }
.free { fill: #f6f6f6; background: #f6f6f6 }
.block { fill: #ddd; stroke: #fff }
.even { fill: #d8d8d8 }
.odd { fill: #f0f0f0 }
.divider { stroke: #999; stroke-width: .5 }
.bound { stroke: #b00020; stroke-dasharray: 6 4 }]]

---@param page Markup
---@param graph Graph
---@param device table
---@param whose string
local function add_figure(page, graph, device, whose)
  page:add('<h2>The arena%s over time</h2>\n<figure>\n<div class="legend">', whose)
  for _, entry in ipairs(COLOURS) do
    page:add('<span><i class="%s"></i>%s</span>', entry[1], entry[1])
  end
  page:add '<span><i class="free"></i>free</span>\n</div>'
  draw_arena(page, graph, device)
  page:add "</figure>"
end

---@param page Markup
---@param section Section
local function add_section(page, section)
  local holds_sizes = section.rows[1] and section.rows[1][2]:find "iB$"
  page:add('<h2>%s</h2>\n<table class="%s">', section.title, holds_sizes and "sizes" or "words")
  for _, row in ipairs(section.rows) do
    page:add("<tr><th>%s</th><td>%s</td><td>%s</td></tr>", row[1], row[2], row[3] or "")
  end
  page:add "</table>"
end

---@param title string
---@param manifest table
---@param programs Graph[]
---@return string
return function(title, manifest, programs)
  return document(title, STYLE, COLOURS, function(page)
    page:add("<p>%s</p>", summaries.headline(manifest))
    for number, stage in ipairs(summaries.stages(manifest.summary)) do
      add_figure(page, programs[number], stage.device, stage.ranks and " of " .. stage.ranks or "")
    end
    for _, section in ipairs(summaries.sections(manifest)) do
      add_section(page, section)
    end
    if manifest.summary.slurm then
      page:add("<h2>For Slurm</h2>\n<pre>%s</pre>", table.concat(manifest.summary.slurm.lines, "\n"))
    end
  end)
end
