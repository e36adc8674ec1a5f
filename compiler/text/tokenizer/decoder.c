#include "compiler/text/tokenizer/decoder.h"

#include <ctype.h>
#include <string.h>
#include <utf8proc.h>

#include "compiler/text/tokenizer/pre_tokenizer.h"
#include "compiler/text/tokenizer/vocabulary.h"

static const char REPLACEMENT_CHARACTER[] = "\uFFFD";

void pieces_add(Pieces *pieces, const char *text, size_t length) {
    LIST_PUSH(pieces->spans, (Span){pieces->bytes.count, pieces->bytes.count + length});
    bytes_append(&pieces->bytes, text, length);
}

void pieces_free(Pieces *pieces) {
    free(pieces->bytes.items);
    free(pieces->spans.items);
}

static size_t valid_length(const char *bytes, size_t length) {
    size_t valid = 0;
    int32_t character;
    while (valid < length && utf8proc_iterate((const uint8_t *)bytes + valid, length - valid, &character) > 0)
        valid += character_length(bytes[valid]);
    return valid;
}

// Whether a character could begin with these bytes, of which there are at least two.
static bool begins_character(const char *bytes, size_t length) {
    char whole[] = "\x80\x80\x80\x80";
    return length < character_length(*bytes) &&
           valid_length(memcpy(whole, bytes, length), sizeof whole - 1) > 0;
}

// A cut character becomes one U+FFFD, and so does each stray byte.
static void add_repaired(Pieces *result, Bytes bytes) {
    for (size_t at = 0; at < bytes.count;) {
        size_t valid = valid_length(bytes.items + at, bytes.count - at);
        pieces_add(result, bytes.items + at, valid);
        at += valid;
        if (at == bytes.count)
            break;
        pieces_add(result, REPLACEMENT_CHARACTER, strlen(REPLACEMENT_CHARACTER));
        size_t cut = 1;
        while (at + cut < bytes.count && begins_character(bytes.items + at, cut + 1))
            cut++;
        at += cut;
    }
}

// A token with a character outside the alphabet, such as an added one, stands for itself.
static void append_unspelled(Bytes *bytes, const char *token, size_t length) {
    size_t before = bytes->count;
    for (size_t at = 0; at < length; at += character_length(token[at])) {
        int byte = byte_level_byte(character_at(token + at));
        if (byte < 0) {
            bytes->count = before;
            bytes_append(bytes, token, length);
            return;
        }
        bytes_append(bytes, &(char){byte}, 1);
    }
}

static bool apply_byte_level(const DecoderStep *step, const Pieces *pieces, Pieces *result, Error *error) {
    (void)step, (void)error;
    Bytes bytes = {0};
    FOR_EACH (span, pieces->spans)
        append_unspelled(&bytes, pieces->bytes.items + span->start, span->end - span->start);
    add_repaired(result, bytes);
    free(bytes.items);
    return true;
}

static bool is_fallback_byte(const char *token, size_t length) {
    return length == strlen("<0xHH>") && memcmp(token, "<0x", 3) == 0 && isxdigit((uint8_t)token[3]) &&
           isxdigit((uint8_t)token[4]) && token[5] == '>';
}

// Unless the whole run is UTF-8, each of its bytes becomes U+FFFD.
static void flush_fallback_bytes(Pieces *result, Bytes *run) {
    if (valid_length(run->items, run->count) < run->count)
        for (size_t i = 0; i < run->count; i++)
            pieces_add(result, REPLACEMENT_CHARACTER, strlen(REPLACEMENT_CHARACTER));
    else if (run->count)
        pieces_add(result, run->items, run->count);
    run->count = 0;
}

static bool apply_byte_fallback(const DecoderStep *step, const Pieces *pieces, Pieces *result, Error *error) {
    (void)step, (void)error;
    Bytes run = {0};
    FOR_EACH (span, pieces->spans) {
        const char *token = pieces->bytes.items + span->start;
        if (is_fallback_byte(token, span->end - span->start)) {
            bytes_append(&run, &(char){strtol(token + 1, NULL, 16)}, 1);
        } else {
            flush_fallback_bytes(result, &run);
            pieces_add(result, token, span->end - span->start);
        }
    }
    flush_fallback_bytes(result, &run);
    free(run.items);
    return true;
}

static bool apply_fuse(const DecoderStep *step, const Pieces *pieces, Pieces *result, Error *error) {
    (void)step, (void)error;
    pieces_add(result, pieces->bytes.items, pieces->bytes.count);
    return true;
}

static bool apply_replace(const DecoderStep *step, const Pieces *pieces, Pieces *result, Error *error) {
    PassageBuffer piece = {0}, replaced = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < pieces->spans.count; i++) {
        Span span = pieces->spans.items[i];
        const char *content = i == 0 && step->drops_in_first ? "" : step->content;
        ok = passage_load(&piece, pieces->bytes.items + span.start, span.end - span.start, error) &&
             pattern_replace(&step->pattern, content, passage_view(&piece), &replaced, error);
        pieces_add(result, replaced.bytes.items, replaced.bytes.count);
    }
    passage_free(&piece);
    passage_free(&replaced);
    return ok;
}

static bool apply_strip(const DecoderStep *step, const Pieces *pieces, Pieces *result, Error *error) {
    (void)error;
    size_t width = strlen(step->content);
    const char *text = pieces->bytes.items;
    FOR_EACH (span, pieces->spans) {
        size_t start = span->start, end = span->end;
        for (int64_t i = 0; i < step->leading && start + width <= end; i++)
            start += memcmp(text + start, step->content, width) == 0 ? width : 0;
        for (int64_t i = 0; i < step->trailing && start + width <= end; i++)
            end -= memcmp(text + end - width, step->content, width) == 0 ? width : 0;
        pieces_add(result, text + start, end - start);
    }
    return true;
}

bool decoder_apply(const Decoder *decoder, Pieces *pieces, Bytes *text, Error *error) {
    bool ok = true;
    for (size_t i = 0; ok && i < decoder->count && pieces->spans.count; i++) {
        Pieces input = *pieces;
        *pieces = (Pieces){0};
        ok = decoder->steps[i].apply(&decoder->steps[i], &input, pieces, error);
        pieces_free(&input);
    }
    FOR_EACH (span, pieces->spans) {
        if (!decoder->count && span != pieces->spans.items)
            bytes_append(text, " ", 1);
        bytes_append(text, pieces->bytes.items + span->start, span->end - span->start);
    }
    return ok;
}

static DecoderStep *add_step(Decoder *decoder, DecoderStep step) {
    decoder->steps[decoder->count] = step;
    return &decoder->steps[decoder->count++];
}

static bool read_plain(void *decoder, json_object *step, Error *error) {
    (void)error;
    const char *type = json_text(step, "type", "");
    add_step(decoder, (DecoderStep){.apply = strcmp(type, "ByteLevel") == 0 ? apply_byte_level
                                             : strcmp(type, "Fuse") == 0    ? apply_fuse
                                                                            : apply_byte_fallback});
    return true;
}

static bool read_replace(void *decoder, json_object *step, Error *error) {
    DecoderStep replace = {.apply = apply_replace, .content = text_copy(json_text(step, "content", ""))};
    return pattern_read(&add_step(decoder, replace)->pattern, step, error);
}

static bool read_metaspace(void *decoder, json_object *step, Error *error) {
    const char *space;
    PrefixScheme prefix;
    if (!metaspace_read(step, &space, &prefix, error))
        return false;
    add_step(decoder, (DecoderStep){.apply = apply_replace,
                                    .pattern.literal = text_copy(space),
                                    .content = text_copy(" "),
                                    .drops_in_first = prefix != PREFIX_NEVER});
    return true;
}

static bool read_strip(void *decoder, json_object *step, Error *error) {
    enum { MAX_STRIPPED = 1024 };
    DecoderStep *strip = add_step(decoder, (DecoderStep){.apply = apply_strip,
                                                         .content = text_copy(json_text(step, "content", "")),
                                                         .leading = json_integer(step, "start", 0),
                                                         .trailing = json_integer(step, "stop", 0)});
    return MAX(strip->leading, strip->trailing) <= MAX_STRIPPED ||
           FAIL(error, "\"start\" and \"stop\" are limited to %d", MAX_STRIPPED);
}

bool decoder_read(Decoder *decoder, const json_object *description, Error *error) {
    static const StepKind kinds[] = {
        {"ByteLevel", read_plain},
        {"ByteFallback", read_plain},
        {"Fuse", read_plain},
        {"Replace", read_replace},
        {"Metaspace", read_metaspace},
        {"Strip", read_strip},
        {NULL, NULL},
    };
    return steps_read(description, &(StageFormat){"decoder", "decoders", kinds}, decoder, error);
}

void decoder_free(Decoder *decoder) {
    for (size_t i = 0; i < decoder->count; i++) {
        pattern_free(&decoder->steps[i].pattern);
        free(decoder->steps[i].content);
    }
}
