"""A small byte-level BPE tokenizer that qlc and transformers both load.

Ids 0 to 255 are the bytes themselves, the merges follow, and the special tokens come last.
"""

import json
from pathlib import Path

BOS, EOS, PAD, TURN_START, TURN_END = "<s>", "</s>", "<pad>", "<|im_start|>", "<|im_end|>"
SPECIAL_TOKENS = (BOS, EOS, PAD, TURN_START, TURN_END)
MERGES = (
    *("Ġ t", "h e", "Ġ a", "i n", "e r", "o n", "r e", "Ġt he", "a t", "Ġ s", "e n", "o u", "i s", "Ġ w"),
    *(
        "a n",
        "o r",
        "i t",
        "in g",
        "e s",
        "Ġ is",
        "Ġt o",
        "n d",
        "Ġa nd",
        "Ġ h",
        "Ġh i",
        "u s",
        "us er",
        "Ċ Ċ",
    ),
)
CHATML = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def byte_alphabet():
    """The character that spells each byte."""
    hidden = [byte for byte in range(256) if byte <= 0x20 or 0x7F <= byte <= 0xA0 or byte == 0xAD]
    return [chr(0x100 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


def added_token(content, id=0, **traits):
    """An entry of "added_tokens": special and matched as written, unless `traits` say otherwise."""
    plain = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    return {"id": id, "content": content, **plain, **traits}


def bos_template(token, id):
    """A post-processor that puts one token before the text."""
    single = [{"SpecialToken": {"id": token, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {token: {"id": token, "ids": [id], "tokens": [token]}},
    }


def write_tokenizer(folder, chat_template=CHATML, add_bos=True, extra_tokens=(), stages=None, **settings):
    """Writes tokenizer.json and tokenizer_config.json, and returns every token's id by its text.

    `extra_tokens` are more special tokens, `stages` replaces members of tokenizer.json, and `settings`
    those of tokenizer_config.json, such as eos_token=TURN_END. A setting of None is left out.
    """
    texts = byte_alphabet() + [merge.replace(" ", "") for merge in MERGES]
    vocabulary = {text: id for id, text in enumerate(texts)}
    special = {text: id for id, text in enumerate((*SPECIAL_TOKENS, *extra_tokens), len(texts))}
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    description = {
        "version": "1.0",
        "added_tokens": [added_token(text, id) for text, id in special.items()],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": bos_template(BOS, special[BOS]) if add_bos else None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": MERGES},
        **(stages or {}),
    }
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": BOS,
        "eos_token": EOS,
        "pad_token": PAD,
        "chat_template": chat_template,
        **settings,
    }
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(description))
    given = {key: value for key, value in settings.items() if value is not None}
    (folder / "tokenizer_config.json").write_text(json.dumps(given))
    return vocabulary | special
