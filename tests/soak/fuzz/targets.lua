-- The fuzzing targets that start in Lua. Gives a function that hands one input to the named target.
local name, put_file = ...
local batches = require "data.batches"
local hardware = require "hardware"
local http = require "native.http"
local jinja = require "text.jinja"
local jobs = require "job"
local json = require "native.json"
local limits = require "host.limits"
local list_trials = require "commands.sweeping.trials"
local mlflow = require "hub.mlflow"
local models = require "models"
local name_runs = require "review.run_names"
local outgoing = require "hub.outgoing"
local pipeline = require "data.pipeline"
local problem = require "host.problem"
local read_run = require "review.run"
local readers = require "data.readers"
local recipes = require "recipe"
local reward_programs = require "rewards.programs"
local report_page = require "review.runs_page"
local samples = require "rewards.samples"
local selectors = require "recipe.selectors"
local splits = require "data.splits"
local tokenizers = require "native.tokenizer"
local tracking = require "export.tracking"
local upload = require "hub.upload"

-- Endless loops are common among the inputs, and would take all the time.
limits.seconds, limits.call_bytes = 0.05, 16 << 20
require("text.jinja.guard").STEPS = 50000

local function attempt(action, ...)
  local ok, cause = xpcall(action, debug.traceback, ...)
  if not ok and not problem.is(cause) then
    error(cause, 0)
  end
end

local function object_of(input)
  local value = json.decode(input)
  return type(value) == "table" and value or problem.raise(nil, "not an object")
end

local function put_json(path, value)
  put_file(path, json.encode(value or json.object {}))
end

local function recipe(...)
  return recipes.load("recipe.lua", { ... })
end

local function round_trip(tokenizer, text)
  local ids, starts, ends = tokenizer:encode(text, true)
  for index = 1, #ids do
    assert(ids[index] < tokenizer:size() and starts[index] <= ends[index] and ends[index] <= #text)
  end
  assert(utf8.len(tokenizer:decode(ids)))
end

local function read_rows(path, input)
  put_file(path, input)
  readers.read(path, {}, function(_, text)
    assert(json.decode(text) or path == "input.json", "a table's row is not JSON")
  end)
end

-- A mutated archive would fail its checksums, so one is made around the input, which is each of its files.
local function zip_of(names, contents)
  local crc = 0xFFFFFFFF
  for position = 1, #contents do
    crc = crc ~ contents:byte(position)
    for _ = 1, 8 do
      crc = crc >> 1 ~ 0xEDB88320 * (crc & 1)
    end
  end
  local members, index = "", ""
  for _, member in ipairs(names) do
    local facts = ("<I2I8I4I4I4I2I2"):pack(10, 0, crc ~ 0xFFFFFFFF, #contents, #contents, #member, 0)
    index = index .. "PK\1\2\10\0" .. facts .. ("<I2I8I4"):pack(0, 0, #members) .. member
    members = members .. "PK\3\4" .. facts .. member .. contents
  end
  return members .. index .. "PK\5\6" .. ("<I4I2I2I4I4I2"):pack(0, #names, #names, #index, #members, 0)
end

-- Requests reach no network. Each gets the input's next answer: a body, with its own `status` if it has one.
local function answer_with(input)
  local answers = object_of(input)
  http.pause = function() end
  function http.request(_, _, _, receive)
    local answer = table.remove(answers, 1)
    if answer == nil then
      return nil, "no answer is left"
    end
    local status = type(answer) == "table" and math.tointeger(answer.status) or 200
    local response = { status = status, headers = { etag = "tag" }, retry_after = 0 }
    receive(json.encode(answer), response)
    return response
  end
end

-- Each does its preparing, and gives the function that takes the inputs.
local targets = {}

function targets.json_rows()
  return function(input)
    read_rows("input.json", input)
  end
end

function targets.csv()
  return function(input)
    attempt(read_rows, "input.tsv", input)
    read_rows("input.csv", input)
  end
end

function targets.workbook()
  return function(input)
    read_rows("input.xlsx", zip_of({ "xl/_rels/workbook.xml.rels", "xl/workbook.xml" }, input))
  end
end

function targets.row()
  local encoders = {}
  local losses = { "sft", "sft { on = 'last' }", "dpo", "kto", "reward_model", "classify { labels = 2 }" }
  table.insert(losses, "grpo { rewards = { reward 'r' } }")
  for index, loss in ipairs(losses) do
    local loaded = recipe("loss=" .. loss, "data.max_length=200") -- which truncates all but prompts
    local model = models.open(loaded)
    encoders[index] = pipeline.row_encoder(loaded, model.source, model:text_settings())
  end
  return function(input)
    put_file("input.json", input)
    local batch = batches.of_rows({ "input.json" }, math.abs)()
    for _, encode in ipairs(encoders) do
      attempt(batches.map_rows, batch, { "input.json" }, function(row, origin)
        return batches.result(origin, encode(row))
      end)
    end
  end
end

function targets.tokenizer()
  return function(input)
    local given = object_of(input)
    for _, file in ipairs { "tokenizer", "tokenizer_config", "special_tokens_map", "config" } do
      put_json(("model/%s.json"):format(file), given[file])
    end
    local tokenizer = tokenizers.open "model/tokenizer.json"
    tokenizer:add_special "<added>"
    tokenizer:decode { 0, 1, 2, 3, 4, 5, 6, 7, 8, 9 }
    round_trip(tokenizer, type(given.text) == "string" and given.text or "")
  end
end

function targets.text()
  local opened = {}
  for index, folder in ipairs(require("native.files").list "tokenizers") do
    opened[index] = tokenizers.open(("tokenizers/%s/tokenizer.json"):format(folder))
  end
  return function(input)
    for _, tokenizer in ipairs(opened) do
      round_trip(tokenizer, input)
    end
  end
end

function targets.template()
  local variables = json.read "variables.json"
  return function(input)
    jinja.compile(input, "template"):render(variables)
  end
end

function targets.selector()
  local modules = {}
  for index, linear in ipairs(models.open(recipe()).linears) do
    modules[index] = linear.module
  end
  return function(input)
    selectors.select({ input }, modules)
  end
end

function targets.recipe()
  return function(input)
    local assignment = input:match "^%-%-set (.*)"
    put_file("input.lua", assignment and 'return include "recipe.lua"' or input)
    recipes.load("input.lua", { assignment })
  end
end

function targets.vary()
  return function(input)
    list_trials("recipe.lua", { set = {}, vary = { input } })
  end
end

function targets.model_config()
  local loaded = recipe("adapters={ lora {} }", "hardware=gpus { 'mine', catalogue = 'cards.json' }")
  return function(input)
    local given = object_of(input)
    put_json("model/config.json", given.config)
    put_json("cards.json", given.cards)
    attempt(hardware.resolve, loaded, 1)
    jobs.open(loaded)
  end
end

function targets.adapter_config()
  local loaded = recipe()
  local model = models.open(loaded)
  return function(input)
    put_file("start/adapter_config.json", input)
    jobs.open(loaded, model)
  end
end

function targets.metrics()
  return function(input)
    local lines = json.decode(input)
    for index, line in ipairs(json.is_array(lines) and lines or {}) do
      lines[index] = json.encode(line) .. "\n"
    end
    put_file("out/recipe/metrics.jsonl", json.is_array(lines) and table.concat(lines) or input)
    report_page { read_run "out/recipe" }
  end
end

function targets.reward_reply()
  return function(input)
    local id, reward = reward_programs.read_reply(input, { 1, 2 })
    assert((id == 1 or id == 2) and (reward == nil or reward - reward == 0))
  end
end

function targets.samples()
  local run = read_run "out/recipe"
  return function(input)
    put_file("out/recipe/samples.jsonl", input .. "\n")
    report_page { run }
    local file = samples.open("out/recipe/samples.jsonl", 1)
    file:recall(1, { { example = 0, ids = { 3, 4 } } }, { "a", "b" })
    file.stream:close()
  end
end

function targets.run_state()
  local other = read_run "out/recipe"
  return function(input)
    put_file("out/recipe/run.json", input)
    local runs = { tracking.read("out/recipe").run, other }
    name_runs(runs)
    report_page(runs)
  end
end

function targets.hub_answers()
  require("hub.client").is_offline = function() return false end
  require("hub.session").access_token = function() return "token" end
  return function(input)
    answer_with(input)
    upload.push("owner/name", outgoing.list "shards", "private")
  end
end

function targets.mlflow_answers()
  local tracked = tracking.read "out/recipe"
  return function(input)
    answer_with(input)
    tracking.send(mlflow.open "http://127.0.0.1", "qlc", tracked)
  end
end

function targets.splits()
  return function(input)
    local given, listing = object_of(input), { id = "datasets/a/b", files = {} }
    for _, file in ipairs(json.is_array(given.files) and given.files or {}) do
      table.insert(listing.files, type(file) == "string" and file or "")
    end
    listing.subsets = json.is_array(given.configs) and given.configs or {}
    splits.choose(splits.of_listing(listing), tostring(given.split))
  end
end

local take = assert(targets[name], "no such target")()
return function(input)
  attempt(take, input)
  collectgarbage "step" -- native objects look small to Lua
end
