local check = ...
local files = require "native.files"
local json = require "native.json"
local tokenizers = require "native.tokenizer"

local cases = {}

local BYTE_LEVEL = { type = "ByteLevel", add_prefix_space = false }
local METASPACE = { type = "Metaspace", replacement = "▁", prepend_scheme = "first", split = false }

-- The vocabulary is the given tokens, then the result of each merge.
local function describe(tokens, merges, stages, model)
  local vocabulary, count = {}, 0
  local function add(token)
    vocabulary[token], count = count, count + 1
  end
  for token in tokens:gmatch "[^ ]+" do
    add(token)
  end
  for _, merge in ipairs(merges) do
    add(type(merge) == "table" and table.concat(merge) or merge:gsub(" ", ""))
  end
  stages, model = stages or {}, model or {}
  model.type, model.vocab, model.merges = "BPE", vocabulary, merges
  stages.model = model
  return stages
end

local function open(description, beside)
  for name, value in pairs(beside or {}) do
    files.write(name, json.encode(value))
  end
  files.write("tokenizer.json", json.encode(description))
  return tokenizers.open "tokenizer.json"
end

local function spelled(tokenizer, text, add_special_tokens)
  local tokens = {}
  for index, id in ipairs((tokenizer:encode(text, add_special_tokens))) do
    tokens[index] = tokenizer:token(id)
  end
  return table.concat(tokens, "|")
end

local function sources(tokenizer, text, add_special_tokens)
  local _, starts, ends = tokenizer:encode(text, add_special_tokens)
  local parts = {}
  for index, start in ipairs(starts) do
    parts[index] = text:sub(start + 1, ends[index])
  end
  return parts
end

function cases.the_lowest_rank_merges_first_then_the_leftmost()
  local tokenizer = open(describe("a b c", { "b c", { "a", "b" }, "a a" }))
  check.equal(spelled(tokenizer, "abc"), "a|bc")
  check.equal(spelled(tokenizer, "aaa"), "aa|a")
  check.equal(spelled(tokenizer, ""), "")
end

function cases.ignore_merges_takes_a_whole_word()
  local stages = { pre_tokenizer = BYTE_LEVEL }
  check.equal(spelled(open(describe("a b Ġ Ġab", {}, stages, { ignore_merges = true })), "ab ab"), "a|b|Ġab")
  check.equal(spelled(open(describe("a b Ġ Ġab", {}, stages)), "ab ab"), "a|b|Ġ|a|b")
end

function cases.unknown_characters_fall_back_to_bytes_or_fuse()
  local model = { unk_token = "<unk>", byte_fallback = true, fuse_unk = true }
  local stages = { decoder = { type = "ByteFallback" } }
  local tokenizer = open(describe("<unk> a <0xC3> <0xA9>", {}, stages, model))
  check.equal(spelled(tokenizer, "é中文a"), "<0xC3>|<0xA9>|<unk>|a")
  check.equal(sources(tokenizer, "é中文a"), { "é", "é", "中文", "a" })
  check.equal(tokenizer:decode { 2, 3, 1, 2, 99 }, "éa\u{FFFD}")
end

function cases.a_merge_across_a_space_is_kept()
  local tokenizer = open(describe("▁ a b", { "a ▁", "▁ b" }, { pre_tokenizer = METASPACE }))
  check.equal(spelled(tokenizer, "b b a b"), "▁b|▁b|▁|a▁|b")
end

function cases.offsets_survive_normalization_and_dropped_bytes()
  local tokenizer = open(describe("é f i x", {}, { normalizer = { type = "NFKC" } }))
  check.equal(sources(tokenizer, "e\u{301}?\u{FB01}x"), { "e\u{301}", "\u{FB01}", "\u{FB01}", "x" })
end

function cases.added_tokens_match_leftmost_longest_with_their_traits()
  local added = {
    { content = "<a", special = true },
    { content = "<a>", special = true, rstrip = true },
    { content = "<b>", lstrip = true },
    { content = "xx", single_word = true },
  }
  local tokenizer = open(describe("x .", {}, { added_tokens = added }))
  check.equal(sources(tokenizer, "<a<a> \nx\u{A0}<b>"), { "<a", "<a> \n", "x", "\u{A0}<b>" })
  check.equal(spelled(tokenizer, "xx.xxx"), "xx|.|x|x|x")
  check.equal({ tokenizer:size(), tokenizer:id "<a>" }, { 6, 3 })
  assert(tokenizer:is_special(3) and not tokenizer:is_special(4) and not tokenizer:is_special(-1))
  check.equal(tokenizer:id "none" or tokenizer:token(6), nil)
end

function cases.the_template_adds_tokens_without_width()
  local mark = { SpecialToken = { id = "s" } }
  local template = {
    type = "TemplateProcessing",
    single = { mark, { Sequence = { id = "A" } }, mark },
    special_tokens = { s = { ids = { 1 } } },
  }
  local tokenizer = open(describe("a s", {}, { post_processor = template }))
  check.equal({ tokenizer:encode("a", true) }, { { 1, 0, 1 }, { 0, 0, 1 }, { 0, 1, 1 } })
  check.equal(spelled(tokenizer, "a", false), "a")
end

function cases.byte_level_decoding_marks_a_cut_character()
  local tokenizer = open(describe("Ġ ä ½ ł", {}, { pre_tokenizer = BYTE_LEVEL, decoder = BYTE_LEVEL }))
  check.equal(tokenizer:decode((tokenizer:encode " 你")), " 你")
  check.equal(tokenizer:decode { 1, 2, 0 }, "\u{FFFD} ")
end

function cases.the_class_rebuilds_the_stages_unless_the_model_type_overrides_it()
  local stages = { normalizer = { type = "Prepend", prepend = "▁" } }
  local description = describe("<unk> <s> </s> ▁ a", { "▁ a" }, stages)
  local settings = { tokenizer_class = "LlamaTokenizerFast", eos_token = "<end>" }
  local beside = { ["tokenizer_config.json"] = settings }
  check.equal(spelled(open(description, beside), "a<end>a"), "▁a|<end>|a")
  beside["config.json"] = { model_type = "phi3" }
  check.equal(spelled(open(description, beside), "a<end>a"), "▁a|<end>|▁a")
end

function cases.a_byte_level_vocabulary_named_llama_keeps_its_spaces()
  local beside = { ["tokenizer_config.json"] = { tokenizer_class = "LlamaTokenizerFast" } }
  check.equal(spelled(open(describe("a Ġ", {}, { pre_tokenizer = BYTE_LEVEL }), beside), "a a"), "a|Ġ|a")
end

function cases.a_long_word_is_not_quadratic()
  local tokenizer = open(describe("a b", { "a b", "ab ab" }))
  local start = os.clock()
  check.equal(#tokenizer:encode(("ab"):rep(1 << 19)), 1 << 18)
  assert(os.clock() - start < 10)
end

function cases.results_outlast_a_full_word_cache()
  local stages = { pre_tokenizer = BYTE_LEVEL, decoder = BYTE_LEVEL }
  local tokenizer = open(describe("0 1 2 3 4 5 6 7 8 9 Ġ", { "1 2" }, stages))
  local numbers = {}
  for number = 1, 140000 do
    numbers[number] = number
  end
  local text = table.concat(numbers, " ") .. " 1 12 123"
  assert(tokenizer:decode((tokenizer:encode(text))) == text)
end

function cases.text_must_be_utf8()
  local tokenizer = open(describe("a", {}))
  check.refuses(function()
    tokenizer:encode "aa\xE9"
  end, "not UTF-8 at byte 3")
end

local function refuses(description, ...)
  check.refuses(function()
    open(description)
  end, "tokenizer.json: ", ...)
end

function cases.what_is_not_supported_is_refused_by_name()
  refuses({ model = { type = "Unigram" } }, 'model: the type "Unigram"')
  refuses(describe("a", {}, { normalizer = { type = "Precompiled" } }), 'normalizer: the type "Precompiled"')
  refuses(describe("a", {}, { post_processor = { type = "BertProcessing" } }), '"BertProcessing"')
  refuses(describe("a", {}, { decoder = { type = "WordPiece" } }), 'decoder: the type "WordPiece"')
  refuses(describe("a", {}, {}, { dropout = 0.1 }), "dropout")
  refuses(describe("a", {}, {}, { end_of_word_suffix = "</w>" }), "end_of_word_suffix")
  local sequence = { type = "Sequence", pretokenizers = { BYTE_LEVEL, { type = "Digits" } } }
  refuses(describe("a", {}, { pre_tokenizer = sequence }), "Digits: a step after ByteLevel")
  check.refuses(function()
    open(describe("a", {}), { ["tokenizer_config.json"] = { tokenizer_class = "BertTokenizer" } })
  end, "tokenizer_config.json", '"BertTokenizer"')
end

function cases.a_damaged_file_is_refused()
  refuses({ version = "1.0" }, 'no "model"')
  refuses(describe("a", { "a b" }), 'the merge "a b" needs a token')
  refuses(describe("a", { "aa" }), "not a pair")
  refuses({ model = { type = "BPE", vocab = { a = -1 }, merges = {} } }, 'the id of "a"')
  refuses(describe("a", {}, { added_tokens = { 5 } }), 'no "content"')
  local split = { type = "Split", behavior = "Isolated", pattern = { Regex = "(a" } }
  refuses(describe("a", {}, { pre_tokenizer = split }), "in the regular expression (a")
end

return cases
