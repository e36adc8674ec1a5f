#include "runtime/serve/decoder.h"

bool decoder_open(Decoder *decoder, Session *session, Error *error) {
    decoder->session = session;
    packer_init(&decoder->packer, session->program, ALONE);
    return session_tensor(session, LOGITS_BINDING, &decoder->device_logits, error);
}

void decoder_close(Decoder *decoder) {
    packer_close(&decoder->packer);
    free(decoder->pieces.items);
    free(decoder->ids.items);
    free(decoder->examples.items);
    free(decoder->logits.items);
    *decoder = (Decoder){0};
}

void decoder_add(Decoder *decoder, Past past, const int32_t *ids, int32_t count) {
    LIST_PUSH(decoder->pieces, (Piece){past, {NO_PARENT, count, 0}});
    for (int32_t i = 0; i < count; i++)
        LIST_PUSH(decoder->ids, ids[i]);
}

static bool pack_pieces(Decoder *decoder, Error *error) {
    size_t first = 0;
    decoder->examples.count = 0;
    FOR_EACH (piece, decoder->pieces) {
        LIST_PUSH(decoder->examples,
                  (Example){&piece->segment, 1, decoder->ids.items + first, .past = &piece->past});
        first += piece->segment.length;
    }
    return packer_prepare_list(&decoder->packer, decoder->examples.items, decoder->examples.count, error) &&
           (decoder->packer.batch.micro_batches == 1 ||
            FAIL(error, "the program has no room for %zu tokens of %zu sequences", first,
                 decoder->pieces.count));
}

bool decoder_run(Decoder *decoder, Error *error) {
    Session *session = decoder->session;
    decoder->device_logits.rows = (int64_t)decoder->pieces.count;
    decoder->logits.count = 0;
    bool ok = pack_pieces(decoder, error) &&
              interpreter_trigger(&session->interpreter, TRIGGER_EVALUATION, &decoder->packer.batch,
                                  &(Metrics){0}, error) &&
              session_fetch(session, decoder->device_logits, &decoder->logits, error);
    decoder->pieces.count = decoder->ids.count = 0;
    return ok;
}

float *decoder_logits(const Decoder *decoder, int64_t piece) {
    int64_t first = piece * decoder->device_logits.columns;
    bool fetched = piece >= 0 && first * sizeof(float) < decoder->logits.count;
    return fetched ? (float *)decoder->logits.items + first : NULL;
}
