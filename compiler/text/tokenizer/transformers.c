#include "compiler/text/tokenizer/transformers.h"

#include <string.h>

#include "compiler/text/tokenizer/steps.h"
#include "runtime/base/file.h"

#define BYTE_LEVEL_MODEL_AND_DECODER                                                                         \
    "'model': {'fuse_unk': false, 'byte_fallback': false}, 'decoder': {'type': 'ByteLevel'}"
#define FALLBACK_DECODERS                                                                                    \
    "{'type': 'Replace', 'pattern': {'String': '▁'}, 'content': ' '}, {'type': 'ByteFallback'}, "          \
    "{'type': 'Fuse'}"

#define CAPITALS "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define SMALL_LETTERS "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define WORD_START "[^\\r\\n\\p{L}\\p{N}]?"

static const char MISTRAL_WORDS[] =
    WORD_START CAPITALS "*" SMALL_LETTERS "+|" WORD_START CAPITALS "+" SMALL_LETTERS
                        "*|\\p{N}| ?[^\\s\\p{L}\\p{N}]+[\\r\\n/]*|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+";

typedef struct {
    const char *name; // without "Tokenizer" and "Fast"
    json_object *(*build)(const json_object *settings);
    const char *default_tokens; // JSON
    bool resets_special_tokens; // to match exactly as written
} TokenizerClass;

// Parses and frees one of this file's own texts, which json-c lets us write with single quotes.
static json_object *parse_owned(char *text) {
    json_object *value = json_tokener_parse(text);
    free(text);
    return value;
}

static const char *prefix_space(const json_object *settings) {
    return json_flag(settings, "add_prefix_space", false) ? "true" : "false";
}

static json_object *build_llama(const json_object *settings) {
    bool prefixed = json_flag(settings, "add_prefix_space", true);
    const char *scheme = !prefixed ? "never" : json_flag(settings, "legacy", false) ? "always" : "first";
    return parse_owned(text_format(
        "{'model': {'fuse_unk': true, 'byte_fallback': true}, 'normalizer': null,"
        " 'pre_tokenizer': {'type': 'Metaspace', 'replacement': '▁', 'prepend_scheme': '%s', 'split': false},"
        " 'decoder': {'type': 'Sequence',"
        "             'decoders': [" FALLBACK_DECODERS ", {'type': 'Strip', 'content': ' ', 'start': %d}]}}",
        scheme, prefixed));
}

static json_object *build_gemma(const json_object *settings) {
    json_object *stages =
        json_tokener_parse("{'model': {'fuse_unk': true, 'byte_fallback': true}, 'pre_tokenizer': null,"
                           " 'normalizer': {'type': 'Replace', 'pattern': {'String': ' '}, 'content': '▁'},"
                           " 'decoder': {'type': 'Sequence', 'decoders': [" FALLBACK_DECODERS "]}}");
    json_object *unknown = json_member(settings, "unk_token", json_type_object);
    const char *text = json_text(settings, "unk_token", json_text(unknown, "content", ""));
    json_object_object_add(json_object_object_get(stages, "model"), "unk_token",
                           json_object_new_string(text));
    return stages;
}

static json_object *build_gpt2(const json_object *settings) {
    return parse_owned(text_format("{" BYTE_LEVEL_MODEL_AND_DECODER ", 'normalizer': null,"
                                   " 'pre_tokenizer': {'type': 'ByteLevel', 'add_prefix_space': %s}}",
                                   prefix_space(settings)));
}

// A pre-tokenizer that makes a word of each match.
static json_object *isolating(const char *regex) {
    json_object *step = json_tokener_parse("{'type': 'Split', 'pattern': {}, 'behavior': 'Isolated'}");
    json_object_object_add(json_object_object_get(step, "pattern"), "Regex", json_object_new_string(regex));
    return step;
}

#define QWEN_WORDS(letters)                                                                                  \
    "(?i:'s|'t|'re|'ve|'m|'ll|'d)|" WORD_START "[" letters "]+|\\p{N}| ?[^\\s" letters "\\p{N}]+[\\r\\n]*|"  \
    "\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"

static json_object *build_qwen(const json_object *settings, const char *regex) {
    json_object *words = isolating(regex);
    json_object *stages =
        parse_owned(text_format("{" BYTE_LEVEL_MODEL_AND_DECODER ", 'normalizer': {'type': 'NFC'},"
                                " 'pre_tokenizer': {'type': 'Sequence', 'pretokenizers': [%s,"
                                "     {'type': 'ByteLevel', 'add_prefix_space': %s, 'use_regex': false}]}}",
                                json_print(words, false), prefix_space(settings)));
    json_object_put(words);
    return stages;
}

static json_object *build_qwen2(const json_object *settings) {
    return build_qwen(settings, QWEN_WORDS("\\p{L}"));
}

static json_object *build_qwen3_5(const json_object *settings) {
    return build_qwen(settings, QWEN_WORDS("\\p{L}\\p{M}"));
}

#define QWEN_TOKENS                                                                                          \
    "{'eos_token': '<|endoftext|>', 'unk_token': '<|endoftext|>', 'pad_token': '<|endoftext|>'}"
#define GPT2_TOKENS                                                                                          \
    "{'bos_token': '<|endoftext|>', 'eos_token': '<|endoftext|>', 'unk_token': '<|endoftext|>'}"

static const TokenizerClass CLASSES[] = {
    {"Llama", build_llama, "{'bos_token': '<s>', 'eos_token': '</s>', 'unk_token': '<unk>'}", false},
    {"Gemma", build_gemma,
     "{'bos_token': '<bos>', 'eos_token': '<eos>', 'unk_token': '<unk>', 'pad_token': '<pad>',"
     " 'mask_token': '<mask>'}",
     false},
    {"GPT2", build_gpt2, GPT2_TOKENS, false},
    {"CodeGen", build_gpt2, GPT2_TOKENS, false},
    {"Qwen2", build_qwen2, QWEN_TOKENS, true},
    {"Qwen3_5", build_qwen3_5, QWEN_TOKENS, false},
};

// The class registered for a model_type serves when the files name none, or always if it overrides.
static const struct {
    const char *model_type, *class_name;
    bool overrides;
} REGISTERED[] = {
    {"gemma", "GemmaTokenizer", false},      {"gemma2", "GemmaTokenizer", false},
    {"gemma3", "GemmaTokenizer", false},     {"gemma3_text", "GemmaTokenizer", false},
    {"gpt2", "GPT2Tokenizer", false},        {"phi", "GPT2Tokenizer", false},
    {"qwen2", "Qwen2Tokenizer", true},       {"qwen2_moe", "Qwen2Tokenizer", false},
    {"qwen3", "Qwen2Tokenizer", false},      {"qwen3_moe", "Qwen2Tokenizer", false},
    {"mistral", "TokenizersBackend", true},  {"ministral", "TokenizersBackend", true},
    {"mixtral", "TokenizersBackend", true},  {"phi3", "TokenizersBackend", true},
    {"mistral3", "TokenizersBackend", true}, {"ministral3", "TokenizersBackend", true},
    {"granite", "TokenizersBackend", true},  {"granitemoehybrid", "TokenizersBackend", true},
    {"olmo2", "TokenizersBackend", true},    {"olmo3", "TokenizersBackend", true},
    {"qwen2_5_vl", "Qwen2Tokenizer", false}, {"qwen3_vl", "Qwen2Tokenizer", false},
    {"qwen3_5", "Qwen3_5Tokenizer", true},   {"qwen3_5_text", "Qwen3_5Tokenizer", false},
};

static const char *class_name(const json_object *settings, const json_object *config) {
    const char *named = json_text(settings, "tokenizer_class", json_text(config, "tokenizer_class", NULL));
    const char *model_type = json_text(config, "model_type", "");
    for (size_t i = 0; i < COUNT_OF(REGISTERED); i++)
        if (strcmp(REGISTERED[i].model_type, model_type) == 0 && (!named || REGISTERED[i].overrides))
            return REGISTERED[i].class_name;
    return named ? named : "TokenizersBackend";
}

static bool is_class(const char *name, const char *stem) {
    if (strncmp(name, stem, strlen(stem)) != 0)
        return false;
    const char *rest = name + strlen(stem);
    return strcmp(rest, "Tokenizer") == 0 || strcmp(rest, "TokenizerFast") == 0;
}

// *class is NULL when tokenizer.json runs as written.
static bool find_class(const char *name, const TokenizerClass **class, Error *error) {
    *class = NULL;
    for (size_t i = 0; i < COUNT_OF(CLASSES); i++)
        if (is_class(name, CLASSES[i].name))
            *class = &CLASSES[i];
    return *class || is_class(name, "PreTrained") || strcmp(name, "TokenizersBackend") == 0 ||
           FAIL(error,
                "the tokenizer_class \"%s\" is not supported; set it to \"TokenizersBackend\" to run "
                "tokenizer.json as written",
                name);
}

// Some byte-level tokenizers call themselves LlamaTokenizer, which would drop every space. transformers
// excepts them by hub id; the vocabulary tells them apart in any folder.
static bool is_mislabelled(const json_object *description, const TokenizerClass *class) {
    json_object *model = json_member(description, "model", json_type_object);
    return class->build == build_llama &&
           !json_member(json_member(model, "vocab", json_type_object), "▁", json_type_int);
}

static void copy_members(json_object *to, json_object *from, bool replace) {
    json_object_object_foreach (from, key, value) {
        if (replace || !json_object_object_get_ex(to, key, NULL))
            json_object_object_add(to, key, json_object_get(value));
    }
}

// A class keeps only the vocabulary, the merges and the post-processor.
static void rebuild_stages(json_object *description, const TokenizerClass *class, json_object *settings) {
    static const char *const kept[] = {"type", "vocab", "merges"};
    json_object *defaults = json_tokener_parse(class->default_tokens);
    copy_members(settings, defaults, false);
    json_object *stages = class->build(settings);
    json_object *model = json_member(description, "model", json_type_object);
    for (size_t i = 0; model && i < COUNT_OF(kept); i++)
        json_object_object_add(json_object_object_get(stages, "model"), kept[i],
                               json_object_get(json_object_object_get(model, kept[i])));
    copy_members(description, stages, true);
    json_object_put(stages);
    json_object_put(defaults);
}

static int compare_ids(const void *first, const void *second) {
    int64_t left = json_integer(*(json_object *const *)first, "id", 0);
    int64_t right = json_integer(*(json_object *const *)second, "id", 0);
    return (left > right) - (left < right);
}

static void add_listed_tokens(json_object *tokens, json_object *listed) {
    json_object *sorted = json_object_new_array();
    json_object_object_foreach (listed, id, token) {
        if (json_object_is_type(token, json_type_object))
            json_object_object_add(token, "id", json_object_new_int64(strtoll(id, NULL, 10)));
        json_object_array_add(sorted, json_object_get(token));
    }
    json_object_array_sort(sorted, compare_ids);
    for (size_t i = 0; i < array_length(sorted); i++)
        json_object_array_add(tokens, json_object_get(json_object_array_get_idx(sorted, i)));
    json_object_put(sorted);
}

static json_object *latest_entry(json_object *tokens, const char *text) {
    for (size_t i = array_length(tokens); i-- > 0;)
        if (strcmp(json_text(json_object_array_get_idx(tokens, i), "content", ""), text) == 0)
            return json_object_array_get_idx(tokens, i);
    return NULL;
}

// `token` is a text or an object with "content"; anything else names no token.
static void add_special_token(json_object *tokens, json_object *token, bool reset) {
    bool is_text = json_object_is_type(token, json_type_string);
    const char *text = is_text ? json_object_get_string(token) : json_text(token, "content", "");
    if (!*text)
        return;
    json_object *entry = reset ? NULL : latest_entry(tokens, text);
    if (!entry) {
        entry = is_text || reset ? json_object_new_object() : json_object_get(token);
        json_object_object_add(entry, "content", json_object_new_string(text));
        json_object_array_add(tokens, entry);
    }
    json_object_object_add(entry, "normalized",
                           json_object_new_boolean(json_flag(entry, "normalized", false)));
    json_object_object_add(entry, "special", json_object_new_boolean(true));
}

// In transformers' order, which decides the ids of the new ones.
static void add_special_tokens(json_object *tokens, json_object *settings, bool reset) {
    static const char *const roles[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < COUNT_OF(roles); i++)
        add_special_token(tokens, json_object_object_get(settings, roles[i]), reset);
    json_object_object_foreach (settings, key, value) {
        const char *suffix = strrchr(key, '_');
        if (suffix && strcmp(suffix, "_token") == 0)
            add_special_token(tokens, value, reset);
    }
    json_object *extra = json_object_object_get(settings, "extra_special_tokens");
    if (!array_length(json_member(settings, "extra_special_tokens", json_type_array)) &&
        !(json_object_is_type(extra, json_type_object) && json_object_object_length(extra)))
        extra = json_object_object_get(settings, "additional_special_tokens");
    if (json_object_is_type(extra, json_type_object)) {
        json_object_object_foreach (extra, role, token) {
            (void)role;
            add_special_token(tokens, token, reset);
        }
    } else if (json_object_is_type(extra, json_type_array)) {
        for (size_t i = 0; i < array_length(extra); i++)
            add_special_token(tokens, json_object_array_get_idx(extra, i), reset);
    }
}

// The description's list, which is made if it is absent or to be emptied.
static json_object *added_tokens_of(json_object *description, bool emptied) {
    if (emptied || !json_member(description, "added_tokens", json_type_array))
        json_object_object_add(description, "added_tokens", json_object_new_array());
    return json_object_object_get(description, "added_tokens");
}

static void revise_added_tokens(json_object *description, const TokenizerClass *class,
                                json_object *settings) {
    json_object *listed = json_member(settings, "added_tokens_decoder", json_type_object);
    json_object *tokens = added_tokens_of(description, class && listed);
    if (listed)
        add_listed_tokens(tokens, listed);
    add_special_tokens(tokens, settings, class && class->resets_special_tokens);
}

// An absent file reads as an empty object.
static bool read_optional(const char *folder, const char *name, json_object **value, Error *error) {
    char *path = path_join(folder, name);
    bool ok =
        file_exists(path) ? json_read_object(path, value, error) : (*value = json_object_new_object(), true);
    free(path);
    return ok;
}

static bool read_settings(const char *folder, json_object **settings, Error *error) {
    if (!read_optional(folder, "tokenizer_config.json", settings, error))
        return false;
    if (json_member(*settings, "added_tokens_decoder", json_type_object))
        return true;
    json_object *older;
    if (!read_optional(folder, "special_tokens_map.json", &older, error))
        return false;
    copy_members(*settings, older, true);
    json_object_put(older);
    return true;
}

// An older tokenizer may list some tokens in added_tokens.json alone, as ids by their texts.
static bool add_older_tokens(json_object *description, const char *folder, Error *error) {
    json_object *ids;
    if (!read_optional(folder, "added_tokens.json", &ids, error))
        return false;
    json_object *tokens = added_tokens_of(description, false), *listed = json_object_new_object();
    json_object_object_foreach (ids, text, id) {
        if (latest_entry(tokens, text) || !json_object_is_type(id, json_type_int))
            continue;
        json_object *entry = json_object_new_object();
        json_object_object_add(entry, "content", json_object_new_string(text));
        json_object_object_add(listed, json_object_get_string(id), entry);
    }
    add_listed_tokens(tokens, listed);
    json_object_put(listed);
    json_object_put(ids);
    return true;
}

// Mistral published some tokenizers with a wrong split, which transformers mends if their settings ask.
static void fix_mistral_regex(json_object *description, const json_object *settings,
                              const json_object *config) {
    enum { LARGEST_UNAFFECTED = 100000 };
    static const char *const types[] = {"mistral", "mistral3", "ministral", "pixtral", "voxtral"};
    json_object *sequence = json_member(description, "pre_tokenizer", json_type_object);
    json_object *steps = json_member(sequence, "pretokenizers", json_type_array);
    json_object *words =
        json_member(json_member(description, "model", json_type_object), "vocab", json_type_object);
    if (!json_flag(settings, "fix_mistral_regex", false) || !array_length(steps) || !words ||
        json_object_object_length(words) <= LARGEST_UNAFFECTED ||
        strtol(json_text(config, "transformers_version", "0"), NULL, 10) >= 5)
        return;
    for (size_t i = 0; i < COUNT_OF(types); i++)
        if (strcmp(types[i], json_text(config, "model_type", "")) == 0)
            json_object_array_put_idx(steps, 0, isolating(MISTRAL_WORDS));
}

// Taken for absent, such a member would leave its tokens to be split as text.
static bool require_type(const json_object *object, const char *key, json_type type, Error *error) {
    return !json_object_object_get(object, key) || json_member(object, key, type) ||
           FAIL(error, "%s must be %s", key, type == json_type_array ? "a list" : "an object");
}

bool transformers_revise(json_object *description, const char *path, Error *error) {
    char *folder = path_folder(path);
    json_object *settings = NULL, *config = NULL;
    const TokenizerClass *class;
    bool ok =
        (require_type(description, "added_tokens", json_type_array, error) || FAIL_AT(error, "%s", path)) &&
        read_settings(folder, &settings, error) && read_optional(folder, "config.json", &config, error) &&
        ((require_type(settings, "added_tokens_decoder", json_type_object, error) &&
          find_class(class_name(settings, config), &class, error)) ||
         FAIL_AT(error, "%s/tokenizer_config.json", folder));
    if (ok && class && is_mislabelled(description, class))
        class = NULL;
    if (ok && class)
        rebuild_stages(description, class, settings);
    if (ok && !json_member(settings, "added_tokens_decoder", json_type_object))
        ok = add_older_tokens(description, folder, error);
    if (ok) {
        revise_added_tokens(description, class, settings);
        fix_mistral_regex(description, settings, config);
    }
    json_object_put(settings);
    json_object_put(config);
    free(folder);
    return ok;
}

char *transformers_class(const char *path, Error *error) {
    char *folder = path_folder(path), *name = NULL;
    json_object *settings = NULL, *config = NULL;
    if (read_settings(folder, &settings, error) && read_optional(folder, "config.json", &config, error))
        name = text_copy(class_name(settings, config));
    json_object_put(settings);
    json_object_put(config);
    free(folder);
    return name;
}
