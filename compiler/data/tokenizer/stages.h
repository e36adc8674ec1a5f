// The inside of a Tokenizer, shared by tokenizer.c and encoder.c.
#ifndef QLC_TOKENIZER_STAGES_H
#define QLC_TOKENIZER_STAGES_H

#include "compiler/data/tokenizer/added_tokens.h"
#include "compiler/data/tokenizer/bpe.h"
#include "compiler/data/tokenizer/decoder.h"
#include "compiler/data/tokenizer/post_processor.h"
#include "compiler/data/tokenizer/pre_tokenizer.h"

struct Tokenizer {
    AddedTokens added;
    Normalizer normalizer;
    PreTokenizer pre_tokenizer;
    Bpe bpe;
    PostProcessor post_processor;
    Decoder decoder;
};

#endif
