-- The counts that preparing data yields, and their wording.
local IGNORED = require("native.tokens").IGNORED
local lengths = require "data.lengths"

local summaries = {}

---@class SplitSummary
---@field examples integer
---@field tokens integer
---@field targets integer trained tokens; an example's first is never one
---@field lengths integer[] in the split's order
---@field prompts? integer[] likewise, what precedes each one's last answer, if the loss samples
---@field prompt_tokens? integer of pairs, which `tokens` and `lengths` count once
---@field unseen_keys? number over all queries: those of a pair's other answer

---@class Summary
---@field hash string of the examples and the splits
---@field ids? integer[] that occur, rising
---@field sample? SampledExample[][] some training steps
---@field shuffle boolean
---@field dropped table<string, integer?> rows, by reason
---@field longest integer tokens, as max_length counts them
---@field unread? string[] columns
---@field note_columns? string[] of the rows in the examples' notes, sorted
---@field truncated integer
---@field split integer rows that became several examples
---@field empty_answers integer rows that train the model to say nothing
---@field imbalance? string a warning about the labels
---@field sources? { name: string, train: integer, eval: integer }[] the examples of those with a name
---@field eval_parts? { metric: string, examples: integer }[] stretches of that split with a loss of their own
---@field train SplitSummary
---@field eval SplitSummary

local REASONS = {
  { "skipped", "skipped by format" },
  { "overlong", "longer than max_length" },
  { "long_prompt", "whose prompt fills max_length" },
  { "equal", "whose answers are equal" },
  { "cut_equal", "whose answers differ only past max_length" },
  { "empty", "with an empty answer" },
  { "no_prompt", "with an empty prompt" },
  { "untrained", "with no token to train" },
  { "trained_elsewhere", "held out of one source but trained in another" },
}

---@param shuffle boolean
---@return Summary
function summaries.new(shuffle)
  local function split()
    return { examples = 0, tokens = 0, targets = 0, lengths = {} }
  end
  local summary = { shuffle = shuffle, dropped = {}, truncated = 0, split = 0, empty_answers = 0 }
  summary.train, summary.eval, summary.longest = split(), split(), 0
  return summary
end

---@param labels integer[]
---@return boolean
function summaries.has_target(labels)
  for position = #labels, 2, -1 do
    if labels[position] ~= IGNORED then
      return true
    end
  end
  return false
end

---What became of a row counts once, however often it is used.
---@param summary Summary
---@param example PackedExample
function summaries.note(summary, example)
  summary.truncated = summary.truncated + (example.truncated and 1 or 0)
  summary.empty_answers = summary.empty_answers + (example.empty_answer and 1 or 0)
end

---@param summary Summary
---@param names string[] of columns
function summaries.note_unread(summary, names)
  local listed = {}
  summary.unread = summary.unread or {}
  for _, name in ipairs(summary.unread) do
    listed[name] = true
  end
  for _, name in ipairs(names) do
    summary.unread[#summary.unread + 1] = not listed[name] and name or nil
  end
end

---@param summary Summary
---@param name? string
---@param train integer examples
---@param eval integer
function summaries.count_source(summary, name, train, eval)
  if name then
    summary.sources = summary.sources or {}
    table.insert(summary.sources, { name = name, train = train, eval = eval })
  end
  if name and eval > 0 then
    summary.eval_parts = summary.eval_parts or {}
    table.insert(summary.eval_parts, { metric = name .. "_loss", examples = eval })
  end
end

---@param summary Summary
---@param split "train"|"eval"
---@param example ExampleSize the split's next
function summaries.count(summary, split, example)
  local counts = summary[split]
  counts.examples = counts.examples + 1
  counts.lengths[counts.examples] = example.length
  counts.tokens = counts.tokens + example.length
  counts.targets = counts.targets + example.targets
  if example.prompt then
    counts.prompts = counts.prompts or {}
    counts.prompts[counts.examples] = example.prompt
  end
  if example.segments then
    local prompt, chosen, rejected = table.unpack(example.segments)
    counts.prompt_tokens = (counts.prompt_tokens or 0) + prompt
    counts.unseen_keys = (counts.unseen_keys or 0) + chosen * rejected
  end
  summary.longest = math.max(summary.longest, lengths.of(example))
end

---@param count integer
---@param noun string
---@return string such as "1,200 rows"
function summaries.counted(count, noun)
  local digits = tostring(count):reverse():gsub("%d%d%d", "%0,"):reverse()
  return ("%s %s%s"):format(digits:gsub("^,", ""), noun, count == 1 and "" or "s")
end
local counted = summaries.counted

---@param summary Summary
---@return string[]
local function dropped_rows(summary)
  local parts = {}
  for _, reason in ipairs(REASONS) do
    local count = summary.dropped[reason[1]]
    parts[#parts + 1] = count and ("dropped %s %s"):format(counted(count, "row"), reason[2])
  end
  return parts
end

---@param summary Summary
---@return integer rows that max_length truncates, splits or drops
function summaries.cut_rows(summary)
  local dropped = summary.dropped
  return summary.truncated + summary.split
    + (dropped.overlong or 0) + (dropped.long_prompt or 0) + (dropped.cut_equal or 0)
end

---@param summary Summary one with no training example
---@return string
function summaries.explain_empty(summary)
  local parts = dropped_rows(summary)
  if summaries.cut_rows(summary) > 0 then
    parts[#parts + 1] = "raise max_length"
  end
  return table.concat(parts, "; ")
end

---What the examples lack, in one line.
---@param summary Summary
---@return string? line nil if nothing is lost
function summaries.losses(summary)
  local parts = dropped_rows(summary)
  if summary.truncated > 0 then
    parts[#parts + 1] = ("truncated %s to max_length"):format(counted(summary.truncated, "row"))
  end
  if summary.split > 0 then
    parts[#parts + 1] = ("split %s into shorter examples"):format(counted(summary.split, "row"))
  end
  if summary.empty_answers > 0 then
    parts[#parts + 1] = ("kept %s with an empty answer"):format(counted(summary.empty_answers, "row"))
  end
  if (summary.unread or {})[1] then
    parts[#parts + 1] = "columns left unread: " .. table.concat(summary.unread, ", ")
  end
  parts[#parts + 1] = summary.imbalance
  return parts[1] and table.concat(parts, "; ")
end

---One line, one for each named source, and another if anything is lost. It has no final newline.
---@param summary Summary
---@return string
function summaries.describe(summary)
  local train = summary.train
  local text = ("%s of %s%s"):format(
    counted(train.examples, "training example"),
    counted(train.tokens, "token"),
    train.targets > 0 and ", " .. counted(train.targets, "target") or ""
  )
  if summary.eval.examples > 0 then
    text = text .. "; " .. counted(summary.eval.examples, "evaluation example")
  end
  for _, source in ipairs(summary.sources or {}) do
    local held_out = source.eval > 0 and "; " .. counted(source.eval, "evaluation example") or ""
    text = ("%s\n  %s: %s%s"):format(text, source.name, counted(source.train, "training example"), held_out)
  end
  local losses = summaries.losses(summary)
  return losses and text .. "\n" .. losses or text
end

return summaries
