-- The sampled answers on the page of qlc report: a run's first group of them, and its last. Answers that are
-- not judged have no group but their step.
local files = require "native.files"
local json = require "native.json"
local samples = require "rewards.samples"

local WINDOW_BYTES = 4 << 20 -- read at either end
local MOST_ANSWERS, MOST_CHARACTERS = 8, 2000

---Lines that are cut short or damaged are passed over, since the run may still be writing.
---@param text string
---@param last_step integer those beyond it await a resumed run
---@return table[][] groups
local function groups_in(text, last_step)
  local groups, last = {}, {}
  for line in text:gmatch "[^\n]*\n" do
    local sample = (samples.step_of(line) or math.huge) <= last_step and json.decode(line)
    if sample and type(sample.answer) == "string" and type(sample.rewards) == "table" then
      local goes_on = sample.step == last.step and (sample.example == last.example or not sample.advantage)
      groups[#groups + 1] = not goes_on and {} or nil
      table.insert(groups[#groups], sample)
      last = sample
    end
  end
  return groups
end

---@param run Run
---@return table[][] groups
local function read_ends(run)
  local stream <close> = io.open(files.join(run.folder, samples.TRAINING), "rb")
  if not stream then
    return {}
  end
  local first = groups_in(stream:read(WINDOW_BYTES) or "", run.last_step)[1]
  stream:seek("set", math.max(0, stream:seek "end" - WINDOW_BYTES))
  local last = table.remove(groups_in(stream:read(WINDOW_BYTES) or "", run.last_step))
  return { first, first and last and last[1].step > first[1].step and last or nil }
end

---@param value any
---@return string
local function number(value)
  return type(value) == "number" and ("%.4g"):format(value) or "–"
end

---@param text string
---@return string
local function shown(text)
  local cut = utf8.len(text) and utf8.offset(text, MOST_CHARACTERS + 1)
  text = cut and cut <= #text and text:sub(1, cut - 1) .. "…" or text
  return (text:gsub("[\0-\8\11-\31\127]", "\u{FFFD}"))
end

---@param page Markup
---@param run Run
---@param group table[]
local function add_group(page, run, group)
  local names, is_judged = json.keys(group[1].rewards), group[1].advantage
  local example = is_judged and ", example " .. json.encode(group[1].example or 0) or ""
  page:add("<h3>%s: step %s%s</h3>", run.name, group[1].step, example)
  page:add "<table>\n<tr><th>Answer</th>"
  for _, name in ipairs(names) do
    page:add("<th>%s</th>", name)
  end
  page:add("<th>%s</th></tr>", is_judged and "Advantage" or "Example")
  for _, sample in ipairs { table.unpack(group, 1, MOST_ANSWERS) } do
    page:add('<tr><td style="white-space: pre-wrap">%s</td>', shown(sample.answer))
    for _, name in ipairs(names) do
      page:add("<td>%s</td>", number(sample.rewards[name]))
    end
    page:add("<td>%s</td></tr>", is_judged and number(sample.advantage) or json.encode(sample.example or 0))
  end
  page:add "</table>"
end

---@param page Markup
---@param runs Run[]
return function(page, runs)
  local has_heading = false
  for _, run in ipairs(runs) do
    for _, group in ipairs(read_ends(run)) do
      if not has_heading then
        page:add "<h2>Sample answers</h2>"
      end
      has_heading = true
      add_group(page, run, group)
    end
  end
end
