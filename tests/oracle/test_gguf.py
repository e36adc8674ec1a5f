"""Whole-model GGUF files of tiny models, in real llama.cpp and real Ollama."""

import json
import shutil
import string

import gguf
import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download
from support import reference
from support.engines import EXACT, Ollama, llama, llama_logits, llama_tokens, needs_llama_cpp, needs_ollama
from support.gguf_files import read_gguf
from support.programs import DEMO_MODEL, SAMPLES
from support.quantized_model import convert_to_fp8, convert_to_mxfp4
from support.serving import START, evaluate, export, generate
from support.tiny_families import FAMILIES, MIXTURES, ROUTERS
from support.tiny_model import Project, write_rows
from support.tiny_tokenizer import BOS, write_tokenizer
from transformers import AutoTokenizer
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN35_SPLIT

pytestmark = needs_llama_cpp

TEXT = "The user is in the woods, and then hits it on the nose. Why? Nobody knows."  # past the windows
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE["original_max_position_embeddings"] = 32
EQUAL_HEADS = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 6}
TRUNCATED_YARN = MIXTURES["gpt_oss"]["rope_scaling"] | {"truncate": True}
MODELS = {name: {"family": name} for name in FAMILIES | MIXTURES} | {
    "llama 3": {"rope_scaling": LLAMA3_ROPE, "tie_word_embeddings": True},
    "llama with an unusual yarn": {"rope_scaling": FAMILIES["olmo2"]["rope_scaling"]},
    "qwen3 with yarn": {"family": "qwen3", "rope_scaling": FAMILIES["olmo3"]["rope_scaling"]},
    "granite4 without rope": {"family": "granite4", "position_embedding_type": "nope"},
    # As the real ones are, since llama.cpp takes no others.
    "olmo2": {"family": "olmo2", "rope_scaling": None, "tie_word_embeddings": True},
    "qwen3_5": {"family": "qwen3_5", "text_config": FAMILIES["qwen3_5"]["text_config"] | EQUAL_HEADS},
    "qwen3_5 text": {"family": "qwen3_5 text", "attention_bias": False, **EQUAL_HEADS},
    "qwen3_5_moe": {
        "family": "qwen3_5_moe",
        "text_config": MIXTURES["qwen3_5_moe"]["text_config"] | EQUAL_HEADS,
    },
    "qwen3_moe": {"family": "qwen3_moe", "norm_topk_prob": True, "mlp_only_layers": []},
    "gpt_oss": {"family": "gpt_oss", "swiglu_limit": 7.0, "rope_scaling": TRUNCATED_YARN},
    "olmo3": {"family": "olmo3", "rope_theta": 5e5},
    "smollm3": {
        "family": "smollm3",
        "num_hidden_layers": 4,
        "no_rope_layer_interval": 4,
        "sliding_window": None,
    },
}
# llama.cpp has no windows for these, so their files' contexts end there, and so do these many characters.
WITHIN_WINDOW = {"mistral": 14, "mixtral": 12, "qwen2": 14, "phi3": 60, "ministral3": 60, "mistral3": 60}


def with_text(name, **changes):
    return {"family": name, "text_config": (MIXTURES[name] | MODELS[name])["text_config"] | changes}


def whole(project, dtype, *flags, **options):
    return export(project, f"{dtype}.gguf", "--format", "merged", "--dtype", dtype, *flags, **options)


def contents(path):
    reader = gguf.GGUFReader(path)
    tensors = {tensor.name: (tensor.tensor_type, tensor.data.tobytes()) for tensor in reader.tensors}
    return tensors, reader.fields["general.file_type"].contents()


def assert_logits_agree(project, text, *flags, **options):
    """With ours, through the loss of one more token, and all of them with transformers' from our folder."""
    ids, theirs = llama_logits(whole(project, "f16", *flags, **options), text)
    folder = export(project, "merged", "--dtype", "fp32", *flags, **options)
    with torch.no_grad():
        model = reference.load_base(folder, reference.UNQUANTIZED).eval()
        ours = model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].numpy()
    # f16 rounds weights and activations to 5e-4 each, a dozen times in a row.
    assert np.abs(theirs - ours).max() < 1e-2 * ours.std()
    print(f" {np.abs(theirs - ours).max() / ours.std():.1e}")
    target = int(ours.argmax())
    write_rows(
        project.folder / "one.jsonl", [{"input_ids": [*ids, target], "labels": [-100] * len(ids) + [target]}]
    )
    settings = [*options.get("settings", ()), "data.eval=one.jsonl"]
    loss = evaluate(project, *flags, settings=settings)["eval_loss"]
    assert np.logaddexp.reduce(theirs) - theirs[target] == pytest.approx(loss, abs=5e-3)


@pytest.mark.parametrize("name", MODELS)
def test_llama_cpps_logits_are_ours(tmp_path, name):
    project = Project(tmp_path, **MODELS[name])
    assert_logits_agree(project, TEXT[: WITHIN_WINDOW.get(name)], *START)


@pytest.mark.parametrize("name", MIXTURES)
@pytest.mark.parametrize("original", [False, True], ids=["fused", "as released"])
def test_each_layout_of_experts_gives_one_file(tmp_path, name, original):
    project = Project(tmp_path, **MODELS[name])
    reference.load_named_class(tmp_path / "model").save_pretrained(
        tmp_path / "again", save_original_format=original
    )
    shutil.copy(tmp_path / "model/tokenizer.json", tmp_path / "again")
    for index, (flags, quant) in enumerate([(START, "nf4"), (("--base",), "none")]):
        first, again = (
            contents(
                export(
                    project,
                    f"{folder}{index}.gguf",
                    "--format",
                    "merged",
                    *flags,
                    settings=[f"model=./{folder}", f"quant={quant}"],
                )
            )
            for folder in ("model", "again")
        )
        assert first == again


@pytest.mark.parametrize("name", ["qwen3_moe", "gpt_oss"])
def test_experts_stored_in_fp8_or_mxfp4_are_dequantized(tmp_path, name):
    project, folder = Project(tmp_path, **MODELS[name]), tmp_path / "model"
    convert_to_mxfp4(folder) if name == "gpt_oss" else convert_to_fp8(folder, (16, 8))
    assert_logits_agree(project, TEXT, *START)


@pytest.mark.parametrize(
    "name", ["llama", "qwen3", "phi", "granite4", "olmo2", "lfm2", "qwen3_5", "gemma4", *MIXTURES]
)
def test_an_adapter_beside_its_base_is_the_merged_model(tmp_path, name):
    adapter = {"modules": ("q_proj", "o_proj", "shared_expert_gate")} if name in MIXTURES else {}
    project = Project(tmp_path, adapter=adapter, **MODELS[name])
    text = TEXT[: WITHIN_WINDOW.get(name)]
    _, merged = llama_logits(whole(project, "fp32", *START), text)
    base, adapter = (
        export(project, "base.gguf", "--format", "merged", "--dtype", "fp32", "--base"),
        export(project, "adapter.gguf", *START),
    )
    np.testing.assert_allclose(llama_logits(base, text, "--lora", adapter)[1], merged, atol=5e-3)


@pytest.mark.parametrize("name", MIXTURES)
def test_a_trained_router_reaches_llama_cpp_as_an_adapter_and_in_a_stack(tmp_path, name):
    project, text = Project(tmp_path, **MODELS[name]), TEXT[: WITHIN_WINDOW.get(name)]
    router = f'lora {{ targets = {{ "{ROUTERS.get(name, "gate")}" }} }}'
    job = ["train.steps=3", "train.optimizer.lr=0.03"]
    alone = [*job, f"adapters={{ {router} }}", "quant=none", "output=out/plan"]
    project.train(*alone)
    _, merged = llama_logits(whole(project, "fp32", settings=alone), text)
    base = export(project, "base.gguf", "--format", "merged", "--dtype", "fp32", "--base", settings=alone)
    adapter = export(project, "adapter.gguf", settings=alone)
    assert np.abs(llama_logits(base, text)[1] - merged).max() > 5e-2
    np.testing.assert_allclose(llama_logits(base, text, "--lora", adapter)[1], merged, atol=5e-3)

    below = 'lora { name = "below", from = "start", trainable = false }'
    stack = [*job, f"adapters={{ {below}, {router} }}", "output=out/stack"]
    project.train(*stack, name="stack")
    assert_logits_agree(project, text, settings=stack)


@pytest.mark.parametrize("flags", [START, ("--base",)], ids=["computed", "stored"])
def test_tensors_of_several_pieces_keep_their_order(tmp_path, flags):
    project = Project(tmp_path, hidden_size=2304, num_attention_heads=18, num_hidden_layers=1)
    assert_logits_agree(project, TEXT, *flags, settings=["quant=none"])


@pytest.mark.parametrize(
    "keys", ["dora = true", 'modules_to_save = { "lm_head", "norm" }', "train_tokens = { 84, 101 }"]
)
def test_all_that_an_adapter_trains_is_merged(tmp_path, keys):
    project = Project(tmp_path, family="qwen3", vocab_size=288)
    write_rows(tmp_path / "rows.jsonl", [{"text": TEXT}] * 4)
    settings = (f"adapters={{ lora {{ {keys} }} }}", "train.steps=2", "train.optimizer.lr=0.05")
    project.train(*settings)
    assert_logits_agree(project, TEXT, settings=(*settings, "output=out/plan"))


@pytest.mark.parametrize(
    "model",
    [
        {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8},
        {"family": "qwen3", "hidden_size": 256, "intermediate_size": 96},
        {"family": "phi3", "hidden_size": 256, "intermediate_size": 256, "rope_scaling": None},
        {"family": "gpt2", "n_inner": 256},
        {
            "family": "gemma4 text",
            "hidden_size": 256,
            "intermediate_size": 256,
            "hidden_size_per_layer_input": 64,
        },
        {
            "family": "lfm2",
            "hidden_size": 256,
            "block_multiple_of": 256,
            "num_hidden_layers": 8,
            "full_attn_idxs": [1, 2, 5, 6],
        },
        MODELS["qwen3_5 text"] | {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 8},
        {"family": "mixtral", "hidden_size": 256, "intermediate_size": 256, "num_local_experts": 8},
        {"family": "granitemoe", "num_local_experts": 8},
        MODELS["qwen3_moe"] | {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 4},
        with_text("qwen3_5_moe", hidden_size=256, shared_expert_intermediate_size=256, intermediate_size=256),
        with_text("gemma4 moe", intermediate_size=256, moe_intermediate_size=256),
        MODELS["gpt_oss"],
    ],
)
def test_the_bytes_are_llama_quantizes(tmp_path, model):
    project = Project(tmp_path, **model)
    exact = whole(project, "fp32", *START)
    for dtype in ("f16", "bf16", "q8_0", "q4_k_m"):
        llama("quantize", exact, tmp_path / "theirs.gguf", dtype, 1)
        (ours, our_type), (theirs, their_type) = map(
            contents, (whole(project, dtype, *START), tmp_path / "theirs.gguf")
        )
        assert {name: kind for name, (kind, _) in ours.items()} == {
            name: kind for name, (kind, _) in theirs.items()
        }
        assert [name for name in ours if ours[name] != theirs[name]] == [] and our_type == their_type


PROSE = "I'll say it's 1234567 or  12,5%!\n\n\tdef f(x):\n        return x**2"
PROSE += "  # naïve Ünïcode, 日本語 🙂\r\n a/b\n"


def field(path, key):
    return read_gguf(path)[0][key]


def prompt_ids(project):
    return generate(project, "--base", "-p", PROSE, "--max-new-tokens", 1)[0]["prompt_ids"]


def real_tokenizer(tmp_path, name, **model):
    """A project whose model is as tiny as a real tokenizer allows."""
    project = Project(tmp_path, **{"vocab_size": 51200, "hidden_size": 32, "num_hidden_layers": 1} | model)
    (tmp_path / "model/tokenizer_config.json").unlink()
    if "/" in name:
        paths = [hf_hub_download(name, file) for file in ("tokenizer.json", "tokenizer_config.json")]
    elif not (paths := list((SAMPLES / "tokenizers" / name).glob("*"))):
        pytest.skip("needs the samples")
    for path in paths:
        shutil.copy(path, tmp_path / "model")
    return project


@pytest.mark.parametrize(
    "name",
    [
        DEMO_MODEL,
        "openai-community/gpt2",
        "phi-2",
        "Llama-2-7B-chat",
        "Mistral-7B-v0.1",
        "Phi-3-mini-4k-instruct",
    ],
)
def test_real_tokenizers_give_our_tokens(tmp_path, name):
    project = real_tokenizer(tmp_path, name)
    path = whole(project, "f16", "--base")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    text = PROSE
    if tokenizer.chat_template:
        turns = [{"role": "user", "content": PROSE}]
        text = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        adds_bos = field(path, "tokenizer.ggml.add_bos_token")
        text = text.removeprefix(tokenizer.bos_token * adds_bos)
    assert llama_tokens(path, text) == prompt_ids(project)


SPACES = r"|\s*[\r\n]+|\s+(?!\S)|\s+"
SUFFIXES = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LLAMA3 = SUFFIXES + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*" + SPACES
GPT_4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+"
    f"{SUFFIXES}?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*"
    f"{SUFFIXES}?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*" + SPACES
)
SPLITS = {
    "llama-bpe": LLAMA3,
    "dbrx": LLAMA3,
    "qwen2": LLAMA3.replace("{1,3}", ""),
    "qwen35": QWEN35_SPLIT,
    "gpt-4o": GPT_4O,
    "tekken": GPT_4O.replace(f"{SUFFIXES}?", "").replace("{1,3}", ""),
    "smollm": None,
}


@pytest.mark.parametrize("name", SPLITS)
def test_each_way_to_split_text_gives_our_tokens(tmp_path, name):
    project, path = real_tokenizer(tmp_path, "openai-community/gpt2"), tmp_path / "model/tokenizer.json"
    description = json.loads(path.read_text())
    split = {"type": "Split", "pattern": {"Regex": SPLITS[name]}, "behavior": "Isolated", "invert": False}
    split |= {"behavior": "Removed", "invert": True} if name == "dbrx" else {}
    steps = [split if SPLITS[name] else {"type": "Digits", "individual_digits": True}]
    steps += [description["pre_tokenizer"] | {"use_regex": not SPLITS[name]}]
    description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": steps}
    description["model"]["ignore_merges"] = name == "llama-bpe"
    path.write_text(json.dumps(description))
    exported = whole(project, "f16", "--base")
    assert field(exported, "tokenizer.ggml.pre") == name
    assert llama_tokens(exported, PROSE) == prompt_ids(project)


@pytest.mark.parametrize("model", [{}, {"family": "gemma4 text", "num_hidden_layers": 4}])
def test_gemmas_tokenizer_gives_our_tokens(tmp_path, model):
    project = real_tokenizer(tmp_path, "Mistral-7B-v0.1", **model, vocab_size_per_layer_input=51200)
    settings = {"tokenizer_class": "GemmaTokenizer", "bos_token": BOS}
    (tmp_path / "model/tokenizer_config.json").write_text(json.dumps(settings))
    assert llama_tokens(whole(project, "f16", "--base"), PROSE) == prompt_ids(project)


@pytest.mark.parametrize("template", ["chatml", "tagged.jinja"])
def test_llama_cpp_chats_in_the_recipes_template(tmp_path, template):
    project = real_tokenizer(tmp_path, "openai-community/gpt2", vocab_size=50257)
    (tmp_path / "tagged.jinja").write_text(
        "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}<|endoftext|>{% endfor %}A:"
    )
    options = {"settings": [f"model.chat_template={template}"]}
    line = generate(project, "--base", "-p", "hi", "--max-new-tokens", 1, **options)[0]
    path = whole(project, "f16", "--base", **options)
    flags = ("-n", 1, "--temp", 0, *EXACT, "--jinja", "--single-turn", "--special", "-p", "hi")
    assert llama("completion", "-m", path, *flags).startswith(line["prompt"] + line["answer"])
    assert llama_tokens(path, line["prompt"]) == line["prompt_ids"]


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    with Ollama(tmp_path_factory.mktemp("ollama")) as server:
        yield server


@needs_ollama
@pytest.mark.parametrize(
    "name", [name for name in MODELS if name not in ("gemma3 multimodal", "qwen3 with yarn")]
)
def test_ollama_runs_each_family(ollama, tmp_path, name):
    """Its own engine for Qwen3 leaves out YaRN's scale."""
    usual = (
        {"sliding_window_pattern": 6, "num_hidden_layers": 6} if name == "gemma3" else {}
    )  # for its engine
    project = Project(tmp_path, **MODELS[name], **usual)
    write_tokenizer(tmp_path / "model", "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}")
    path = whole(project, "f16", *START)
    for text in (f"hither{letter}" for letter in string.ascii_lowercase):
        ids, logits = llama_logits(path, text)
        if ord("!") <= logits.argmax() <= ord("~"):  # Ollama says nothing of half a character
            break
    # For Gemma 4, Ollama puts its own template in the place of any other.
    asked = text if name.startswith("gemma4") else [{"role": "user", "content": text}]
    reply = ollama.chat(path, asked, 1, logprobs=True, top_logprobs=3)
    assert reply["prompt_eval_count"] == len(ids)
    best = np.sort(logits)[::-1][:3] - np.logaddexp.reduce(logits)
    assert [top["logprob"] for top in reply["logprobs"][0]["top_logprobs"]] == pytest.approx(best, abs=0.02)


AWKWARD = (
    '{{ bos_token }}{% for m in messages %}{{ \'"""\\n{{ .System }}\\\\ $last\u00a0é\' }}'
    "{{ m.role }}: {{ m.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %} assistant:{% endif %}"
)


@needs_ollama
@pytest.mark.parametrize(
    "name", ["awkward", *sorted(path.stem for path in SAMPLES.glob("templates/*.jinja"))]
)
def test_ollama_renders_chats_as_the_template_does(ollama, tmp_path, name, documented_date):
    template = AWKWARD if name == "awkward" else (SAMPLES / f"templates/{name}.jinja").read_text()
    project = Project(tmp_path, num_hidden_layers=1, max_position_embeddings=4096)
    write_tokenizer(tmp_path / "model", template)
    path, tokenizer = whole(project, "f16", "--base"), AutoTokenizer.from_pretrained(tmp_path / "model")
    adds_bos = field(path, "tokenizer.ggml.add_bos_token")
    roles = {"S": "system", "U": "user", "A": "assistant"}
    for letters in ("U", "SU", "UAU", "SUAUAU"):
        turns = [{"role": roles[letter], "content": f"Text {at}."} for at, letter in enumerate(letters)]
        if letters[0] == "S" and name in (
            "gemma-2-it",
            "Mistral-7B-Instruct-v0.1-early",
            "Phi-3-mini-128k-early",
        ):
            continue  # they take no system message
        expected = tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        reply = ollama.chat(path, turns, 1, _debug_render_only=True)
        assert BOS * adds_bos + reply["_debug_info"]["rendered_template"] == expected
