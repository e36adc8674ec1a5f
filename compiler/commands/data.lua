-- qlc data: the examples as the model sees them.
local data = require "data"
local fields = require "data.fields"
local hub = require "hub"
local json = require "native.json"
local losses = require "losses"
local models = require "models"
local preference_pairs = require "data.pairs"
local problem = require "host.problem"
local prompts = require "data.prompts"
local recipes = require "recipe"
local regex = require "native.regex"
local summaries = require "data.summary"
local system = require "native.system"
local tokens = require "native.tokens"
local vocabularies = require "text.vocabulary"

local IGNORED = tokens.IGNORED
local SHOWN_BY_DEFAULT = 3
local SEGMENT_NAMES = { [2] = { "prompt", "completion" }, [3] = { "prompt", "chosen", "rejected" } }
local OPEN, CLOSE = "⟦", "⟧"
local TRAINED_COLOUR, PLAIN_COLOUR = "\27[32m", "\27[0m"
local UNSEEN = [=[[\p{Cf}\p{Zl}\p{Zp}\p{Default_Ignorable_Code_Point}\x{2800}]]=]

---@type table<string, string|false> by character, as they are met
local spellings = {}

---Spells out what a terminal would hide or reorder, and our own marks. `system.print` does so for controls.
---@param text string
---@return string
local function visible(text)
  return (text:gsub("[\xC2-\xF4][\x80-\xBF]+", function(letter)
    if spellings[letter] == nil and utf8.len(letter) == 1 then
      local code = utf8.codepoint(letter)
      spellings[letter] = (letter == OPEN or letter == CLOSE or regex.matches(UNSEEN, letter))
        and (code > 0xFFFF and "\\U%08x" or "\\u%04x"):format(code)
    end
    return spellings[letter]
  end))
end

---@param example Example
---@param origin ExampleOrigin
---@param loss table the recipe's
local function write_json(example, origin, loss)
  local function member(name, list)
    io.stdout:write(('"%s":[%s],'):format(name, table.concat(list, ",")))
  end
  io.stdout:write "{"
  if example.segments then
    for index, segment in ipairs(preference_pairs.segments(example)) do
      member(SEGMENT_NAMES[#example.segments][index] .. "_ids", segment.ids)
    end
  else
    member("input_ids", example.ids)
    member("labels", example.labels)
  end
  local cells = fields.cells(fields.of(loss), example.fields)
  for _, name in ipairs(json.keys(cells)) do
    io.stdout:write(('"%s":%s,'):format(name, json.encode(cells[name])))
  end
  io.stdout:write(('"split":"%s"}\n'):format(origin.split))
end

---Splits an example wherever training starts or stops. Nothing predicts the first token.
---@param example Example
---@param is_answer? boolean it continues a prompt
---@return { trained: boolean, ids: integer[] }[]
local function stretches(example, is_answer)
  local found = {}
  for position, id in ipairs(example.ids) do
    local trained = (position > 1 or is_answer or false) and example.labels[position] ~= IGNORED
    if #found == 0 or found[#found].trained ~= trained then
      found[#found + 1] = { trained = trained, ids = {} }
    end
    table.insert(found[#found].ids, id)
  end
  return found
end

---Decodes ever longer prefixes, since a decoder treats the start of a text specially. A character whose bytes
---lie in two stretches goes to the second.
---@param tokenizer? Tokenizer
---@return fun(ids: integer[]): string the text that these ids add to those before
local function running_decoder(tokenizer)
  local seen, shown = {}, 0
  return function(ids)
    table.move(ids, 1, #ids, #seen + 1, seen)
    local text = tokenizer and tokenizer:decode(seen) or table.concat(seen, " ")
    while text:sub(-3) == "\u{FFFD}" do
      text = text:sub(1, -4)
    end
    local added = text:sub(shown + 1)
    shown = math.max(shown, #text)
    return visible(added)
  end
end

---@param example Example or one of a pair's segments
---@param tokenizer? Tokenizer
---@param prompt? integer[] the ids that it continues
local function show_tokens(example, tokenizer, prompt)
  local coloured = system.is_terminal(1) and (os.getenv "NO_COLOR" or "") == ""
  local decode = running_decoder(tokenizer)
  decode(prompt or {})
  for _, stretch in ipairs(stretches(example, prompt ~= nil)) do
    if stretch.trained then
      io.stdout:write(coloured and TRAINED_COLOUR or "")
      system.print(OPEN .. decode(stretch.ids) .. CLOSE)
      io.stdout:write(coloured and PLAIN_COLOUR or "")
    else
      system.print(decode(stretch.ids))
    end
  end
  system.print "\n"
end

---@param example Example
---@param origin ExampleOrigin
---@param loss table the recipe's
---@param tokenizer? Tokenizer without one, the ids are shown
local function show(example, origin, loss, tokenizer)
  local facts = { summaries.counted(#example.ids, "token") }
  local targets = tokens.count_targets(tokens.pack(example.labels))
  local cells = fields.cells(fields.of(loss), example.fields)
  facts[2] = targets > 0 and targets .. " trained" or nil
  for _, name in ipairs(json.keys(cells)) do
    facts[#facts + 1] = name .. " " .. json.encode(cells[name])
  end
  facts[#facts + 1] = example.truncated and "truncated" or nil
  system.print(visible(("== %s (%s): %s\n"):format(origin.place, origin.split, table.concat(facts, ", "))))
  local segments = example.segments and preference_pairs.segments(example) or { example }
  for index, segment in ipairs(segments) do
    if example.segments then
      local name = SEGMENT_NAMES[#segments][index]
      system.print(("-- %s: %s\n"):format(name, summaries.counted(#segment.ids, "token")))
    end
    show_tokens(segment, tokenizer, index > 1 and segments[1].ids or nil)
  end
  system.print "\n"
end

---@param name string
---@param lengths integer[]
---@return string
local function length_line(name, lengths)
  table.sort(lengths)
  local function percentile(percent)
    return lengths[(#lengths * percent + 99) // 100]
  end
  local line = "%s lengths: min %d, median %d, 90%% %d, 99%% %d, max %d\n"
  return line:format(name, lengths[1], percentile(50), percentile(90), percentile(99), lengths[#lengths])
end

---@param recipe table
---@param source Source
---@param config table
---@param limit integer
local function write_text(recipe, source, config, limit)
  local shown = {}
  local summary = data.prepare(recipe, source, config, nil, function(example, origin)
    shown[#shown + 1] = { example = example, origin = origin }
  end, limit)
  local decodes = #shown > 0 and recipe.settings.data.kind ~= "synthetic" and source:file "tokenizer.json"
  local template = recipe.settings.model.chat_template
  local tokenizer = decodes and vocabularies.open(source, config, template).tokenizer or nil
  for _, item in ipairs(shown) do
    show(item.example, item.origin, recipe.settings.loss, tokenizer)
  end
  if #shown > 0 then
    local total = summaries.counted(summary.train.examples + summary.eval.examples, "example")
    local key = losses.find(recipe.settings.loss).labels and "the last token is scored"
      or prompts.wanted_by(recipe.settings.loss) and "the model's answers will follow"
      or "trained tokens are in " .. OPEN .. CLOSE
    system.print(("Showing %d of %s; %s.\n"):format(#shown, total, key))
  end
  system.print(visible(data.describe(summary)) .. "\n")
  for _, split in ipairs { "train", "eval" } do
    system.print(summary[split].examples > 0 and length_line(split, summary[split].lengths) or "")
  end
end

---@param recipe table
---@param source Source
---@param config table
---@param limit number
local function write_lines(recipe, source, config, limit)
  local summary = data.prepare(recipe, source, config, nil, function(example, origin)
    write_json(example, origin, recipe.settings.loss)
  end, limit)
  local lost = summaries.losses(summary)
  if lost then
    system.notify(visible(lost))
  end
end

---@param text? string
---@return integer?
local function parse_limit(text)
  local limit = text and text:find "^%d+$" and math.tointeger(tonumber(text))
  if text and not limit then
    error(problem.new(("--limit takes a number of examples, not '%s'"):format(text), problem.USAGE))
  end
  return limit
end

---@type Command
return {
  summary = "show the examples as the model sees them, with trained tokens marked",
  operands = { "RECIPE" },
  flags = {
    { name = "--json", help = "write a line for each example, with its token ids" },
    { name = "--limit", value = "N", help = ("how many to show (%d; --json: all)"):format(SHOWN_BY_DEFAULT) },
  },
  run = function(options, path)
    local limit = parse_limit(options.limit)
    local recipe = recipes.load(path, options.set)
    local source = hub.locate(recipe.settings.model, recipe.where "model")
    local config = json.read(source:required_file "config.json")
    config.vocab_size = config.vocab_size or models.open(recipe).vocabulary
    if options.json then
      write_lines(recipe, source, config, limit or math.huge)
    else
      write_text(recipe, source, config, limit or SHOWN_BY_DEFAULT)
    end
    local written, cause = io.stdout:flush()
    if not written then
      problem.raise("standard output", "%s", cause)
    end
  end,
}
