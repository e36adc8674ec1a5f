"""The folder that a fuzzing target runs in, and its first inputs. All the samples here are model-written."""

import hashlib
import json
import re
import shutil
import struct
import subprocess
from pathlib import Path

from support.examples import assistant, user
from support.layouts import layout_settings
from support.programs import BUILD, ROOT, set_flags
from support.tiny_families import FAMILIES
from support.tiny_model import Project, make_rows, save_tensors, write_rows
from support.tiny_tokenizer import added_token, bos_template
from support.workbooks import STYLES, inline

FUZZ_BUILD = BUILD / "fuzz"
TEXT = "It's 1234 o'clock,  <s>a ab</s> café 中文 😀 ▁ﬁ\r\n\n <0x41> "
CALL = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": [1.5, None, True]}}}]
CHAT = [{"role": "system", "content": " Be brief."}, user(TEXT), assistant("", tool_calls=[CALL])]
CHAT += [{"role": "tool", "content": "2"}, assistant("Two.")]
SHAREGPT = [{"from": "human", "value": "Add"}, {"from": "function_call", "value": '{"name": "add"}'}]
ROWS = [
    {"text": TEXT},
    {"prompt": "Answer: ", "completion": "hi"},
    {"prompt": [user([{"type": "text", "text": "Hi"}])], "completion": [assistant("Hello")]},
    {"messages": CHAT, "tools": TOOLS, "chat_template_kwargs": {"enable_thinking": False}},
    {"input_ids": [1, 2, 3], "labels": [-100, 2, 3], "attention_mask": [1, 1, 0]},
    {"instruction": "Add", "input": "1 1", "output": "2", "system": "Hm", "history": [["a", "b"]]},
    {"conversations": SHAREGPT, "tools": json.dumps(TOOLS)},
    {"prompt": "The sky is", "chosen": " blue", "rejected": " green"},
    {"chosen": [user("Hi"), assistant("Hello")], "rejected": [user("Hi"), assistant("Go")]},
    {"conversations": SHAREGPT[:1], "chosen": {"from": "gpt", "value": "2"}, "rejected": assistant("3")},
    {"input": {"messages": CHAT[:2]}, "preferred_output": CHAT[4:], "non_preferred_output": CHAT[2:3]},
    {"prompt_ids": [1], "chosen_ids": [2, 3], "rejected_ids": [4]},
    {"prompt": "Is it?", "completion": " Yes", "label": True},
    {"text": "Fine", "label": 1},
    {"prompt": "Q", "chosen": "A", "rejected": "B", "margin": 0.5},
]
TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}{% for c in m.tool_calls %}{{ c | tojson }}{% endfor %}"
    "<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
PLANS = {
    "plan": ("data.holdout=1", "train.steps=2", "train.save_every=1", "precision=fp16"),
    "ranks": ("train.steps=2", *layout_settings({"shard": 2, "pipeline": 2})),
    "pairs": (
        "loss=dpo {}",
        "data=synthetic { examples = 4, length = 8, prompt_length = 2 }",
        "quant=int8 {}",
    ),
    "streamed": ("hardware=gpus { 'T4' }", "execution={ stream_weights = true, offload = true }"),
    "dora": (
        "adapters={ lora { dora = true, dropout = 0.1, train_tokens = { 5 } } }",
        "train.optimizer.bits=8",
    ),
}


def run_transparent(program, *arguments, cwd):
    """The fuzzing build's programs write files without checksums or compression."""
    result = subprocess.run([FUZZ_BUILD / program, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode in (0, 75), result.stderr


def tokenizer_designs():
    """Members of tokenizer.json. Between them they have every kind of stage."""

    def stage(kind, **members):
        return {"type": kind, **members}

    byte_level = stage("ByteLevel", add_prefix_space=True, use_regex=True)
    metaspace = stage("Metaspace", replacement="▁", prepend_scheme="first", split=True)
    words = stage(
        "Split", pattern={"Regex": r" ?\p{L}+|\p{N}{1,3}|\s+(?!\S)"}, behavior="Isolated", invert=False
    )
    marks = [stage("Prepend", prepend="▁"), stage("Replace", pattern={"String": " "}, content="▁")]
    unmark = [stage("Replace", pattern={"String": "▁"}, content=" "), stage("ByteFallback"), stage("Fuse")]
    tokens = ["<unk>", "<s>", "</s>", *"ab1Ġ▁", "ab", "▁a", "▁ab", "<0x41>", "<0xC3>", "<0xA9>", "11"]
    model = stage("BPE", unk_token="<unk>", byte_fallback=True, fuse_unk=True, ignore_merges=False)
    model |= {"vocab": {token: id for id, token in enumerate(tokens)}}
    model |= {"merges": ["a b", ["▁", "a"], "▁ ab", "1 1"]}
    added = [added_token("<s>", 1, rstrip=True), added_token("</s>", 2, lstrip=True)]
    added += [added_token("café", 15, normalized=True, single_word=True)]
    designs = [
        {"normalizer": stage("NFKC"), "pre_tokenizer": byte_level, "decoder": byte_level},
        {"pre_tokenizer": stage("Sequence", pretokenizers=[words, stage("Digits"), byte_level])},
        {"normalizer": stage("NFD"), "pre_tokenizer": metaspace, "decoder": metaspace},
        {"normalizer": stage("Sequence", normalizers=marks)}
        | {"decoder": stage("Sequence", decoders=[*unmark, stage("Strip", content=" ", start=1, stop=0)])},
    ]
    after = stage("Sequence", processors=[byte_level, bos_template("<s>", 1)])
    return [{"model": model, "added_tokens": added, "post_processor": after} | design for design in designs]


def tokenizer_seeds(_):
    settings = {"eos_token": {"content": "</s>"}, "additional_special_tokens": ["<x>"], "legacy": False}
    settings |= {"added_tokens_decoder": {"16": added_token("<y>")}}
    for design, name in zip(tokenizer_designs(), ("CodeGen", "PreTrained", "Gemma", "Llama"), strict=True):
        yield {"tokenizer": design, "text": TEXT, "special_tokens_map": {"pad_token": "<unk>"}} | {
            "tokenizer_config": settings | {"tokenizer_class": f"{name}TokenizerFast"},
            "config": {"model_type": "llama"},
        }


def workbook_seeds(_):
    """One document serves as every part of the workbook."""
    link = '<Relationship Id="{0}" Type="{0}" Target="workbook.xml"/>'
    links = "".join(map(link.format, ("styles", "sharedStrings", "sheet")))
    cells = ['<c t="s"><v>0</v></c>', *(f'<c s="{n}"><f>A1</f><v>{n}.5</v></c>' for n in range(7))]
    rows = "".join(f"<row>{cell}</row>" for cell in (inline("text", 'r="A1"'), *cells))
    return [f'<a>{links}<sheet name="S" id="sheet"/>{STYLES}<si><t>a_x000D_</t></si>{rows}</a>']


def model_seeds(_):
    card = {
        "capability": 86,
        "memory_mib": 9000,
        "tflops": 9,
        "fp32_tflops": 3,
        "gb_per_s": 9,
        "link_gb_per_s": 9,
    }
    rope = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    quantized = {"quant_method": "bitsandbytes", "load_in_4bit": True, "llm_int8_skip_modules": ["mlp"]}
    more = {
        "rope_parameters": rope | {"original_max_position_embeddings": 64},
        "quantization_config": quantized,
    }
    for config in (*FAMILIES.values(), FAMILIES["llama"] | more):
        yield {"config": config, "cards": {"mine": card, "T4": {"reserve_mib": 900}}}


def adapter_seeds(folder):
    config = json.loads((folder / "start/adapter_config.json").read_text())
    yield config | {"rank_pattern": {"q_.*": 4}, "alpha_pattern": {"mlp.up_proj": 2.5}, "use_rslora": True}
    yield config | {"modules_to_save": ["norm"], "trainable_token_indices": {"embed_tokens": []}}
    yield config | {"init_lora_weights": "gaussian", "trainable_token_indices": [1, 2], "use_dora": False}


def sections_of(plan):
    contents, position = plan.read_bytes(), 16
    while position < len(contents):
        (length,) = struct.unpack_from("<I", contents, position + 24)
        position += 32 + length
        yield contents[position - length : position]


def token_seeds(folder):
    """What qlc wrote, and three tokens by hand: as version 1 had them, and as a tree with a field."""

    def file_of(version, values, entry, rest=b""):
        block = struct.pack(f"<{6 + len(values)}i", 1, 2, 3, -100, -1, 7, *values)
        index = struct.pack(f"<IIQ{len(entry)}iI", len(block), 1, 0, *entry, 0) + rest
        trailer = struct.pack("<Q4I2Q", 16 + len(block), 1, 1, 1, 0, 0, 0)
        return struct.pack("<8sQ", b"QLCTOKEN", version) + block + index + trailer

    yield from ((folder / f"{name}.bin.tokens").read_bytes() for name in ("plan", "pairs"))
    yield file_of(1, [], [3, 1, 1, 1, 2])
    segments, field = (-1, 1, 0, 0, 1, 1, 1, 1, 2), (b"weight", 0, 1, 1)
    yield file_of(2, [4, 5, 6], [3, 2], struct.pack("<9i52s3i", *segments, *field))


def program_seeds(folder):
    programs = [part for name in PLANS for part in list(sections_of(folder / f"{name}.bin"))[1:]]
    return [*programs, programs[0].partition(b"evaluate\0")[2][1:]]  # version 1 starts after the routines


def safetensors_seeds(folder):
    entry = {"dtype": "BF16", "shape": [2, 3, 4], "data_offsets": [0, 48]}
    yield {"__metadata__": {}, "a": entry, "b": entry | {"dtype": "U8", "shape": [48]}}
    yield {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    yield (folder / "shards/one.safetensors").read_bytes()


def checkpoint_seeds(folder):
    def read(name):
        path = f"out/recipe/{name}"
        text = (folder / path).read_text()
        return {path: json.loads(text) if name.endswith(".json") else text}

    files = read("run.json") | read("metrics.jsonl") | read("checkpoints/step-1/state.json")
    yield from (files, files | read("checkpoints/step-1/checksums.txt"))
    yield from (path.read_bytes() for path in folder.glob("out/recipe/*/events.*"))


def template_seeds(_):
    lines = (ROOT / "tests/oracle/jinja_snippets.txt").read_text().splitlines()
    return [TEMPLATE, *(line.removeprefix("! ").replace("⏎", "\n") for line in lines if "{" in line)]


def recipe_seeds(_):
    yield from (path.read_text() for path in sorted(ROOT.glob("recipes/**/*.lua")))
    yield 'local base = include "recipe.lua" --[=[ { ]=]\nreturn base:with { train = { ["epochs"] = 0.5 } }'
    yield from (f"--set {setting}" for settings in PLANS.values() for setting in settings)


def split_seeds(_):
    files = ["data/train-00000-of-00001.parquet", "a/test_1.jsonl", "dev/x.csv", "README.md"]
    listed = [{"split": "train", "path": ["data/**", "a/*.js[o]nl"]}]
    yield {"files": files, "split": "train+test"}
    yield {
        "files": files,
        "split": "all",
        "configs": [{"config_name": "a", "data_files": listed, "default": True}],
    }
    yield {"files": files, "split": "train", "configs": [{"config_name": "default", "data_dir": "data"}]}


def hub_seeds(folder):
    """The answers to an upload of two large files, whole and in parts, to a repository that exists."""
    paths, place = sorted((folder / "shards").iterdir()), {"href": "http://127.0.0.1/a"}
    files = [{"path": path.name, "uploadMode": "lfs", "shouldIgnore": False} for path in paths]
    parts = place | {"header": {"chunk_size": "4096", "1": place["href"]}}
    objects = [
        {"oid": hashlib.sha256(path.read_bytes()).hexdigest(), "actions": actions}
        for path, actions in zip(paths, ({"upload": place, "verify": place}, {"upload": parts}), strict=True)
    ]
    exists = [{"status": 409, "error": "It exists"}, {"private": True}]
    yield [*exists, {"files": files}, {"objects": objects}, {}, {}, {}, {}, {"commitOid": "a"}]


def mlflow_seeds(_):
    data = {kind: [{"key": "loss", "value": "1", "step": 1}] for kind in ("params", "tags", "metrics")}
    run = {"info": {"run_id": "a", "status": "RUNNING"}, "data": data}
    found, absent = {"experiment": {"experiment_id": "1"}}, {"error_code": "RESOURCE_DOES_NOT_EXIST"}
    yield [found, {"runs": [run]}, {}, {}, {}, {}]
    yield [absent | {"status": 404, "message": "None"}, {}, found, {}, {}, {"run": run}, {}, {}, {}, {}]


# Each target's seeds, and the sources whose words its inputs are likely to hold.
TARGETS = {
    "plan": (
        lambda folder: [(folder / "plan.bin").read_bytes(), next(sections_of(folder / "ranks.bin"))],
        "runtime/format/layout.c runtime/format/settings.c runtime/exec/job.c",
    ),
    "program": (program_seeds, "kernels/ops.def runtime/format/feeds.[ch]"),
    "tokens": (token_seeds, "runtime/format/tokens_layout.h"),
    "checkpoint": (
        checkpoint_seeds,
        "runtime/store/checkpoints.c runtime/store/stamp.c runtime/train/output.c",
    ),
    "metrics": (
        lambda folder: [[json.loads(line) for line in (folder / "out/recipe/metrics.jsonl").open()]],
        "compiler/review/run*.lua",
    ),
    "safetensors": (safetensors_seeds, "runtime/format/safetensors.c"),
    "json_rows": (
        lambda _: [json.dumps(ROWS, indent=1), "\ufeff" + "\r\n\n".join(map(json.dumps, ROWS))]
        + [{"data": ROWS}, {"text": {"0": "a", "1": 4.5}}, {"columns": ["a"], "data": [[2**70]]}, CHAT],
        "compiler/data/readers/json* compiler/host/json_decode.c",
    ),
    "csv": (
        lambda _: [',a,b\n0,"x,""y""\r\nz",é\n\n1,5" nail,\n', "sep=;\na; b\n1; 2", "a\tb\n1\t2\n"]
        + ['My rows\ntext\tid\n"a\nb"\t1\n"Hi" she said\n'],
        "compiler/data/readers/delimited.* compiler/data/readers/tables.lua",
    ),
    "workbook": (workbook_seeds, "compiler/data/readers/workbooks.lua"),
    "row": (lambda _: ROWS, "compiler/data/dialects.lua compiler/data/messages.lua compiler/data/*rows.lua"),
    "tokenizer": (tokenizer_seeds, "compiler/text/tokenizer/*.c"),
    "text": (lambda _: [TEXT], "tests/support/tiny_tokenizer.py"),
    "template": (template_seeds, "compiler/text/jinja/*.lua"),
    "selector": (
        lambda _: ["q_proj", "layers[-1:4:2].mlp.*", "*[0].*_attn.Wqkv"],
        "compiler/recipe/meanings.lua",
    ),
    "recipe": (recipe_seeds, "stdlib.lua"),
    "model_config": (model_seeds, "compiler/models/*.lua"),
    "adapter_config": (adapter_seeds, "compiler/adapters/peft*.lua"),
    "splits": (split_seeds, "compiler/data/splits.lua"),
    "vary": (
        lambda _: ["train.seed=1, 2", "loss=sft { on = 'all' },dpo", 'data.files="a,b",c/d'],
        "stdlib.lua",
    ),
    "reward_reply": (
        lambda _: [{"id": 1, "reward": 0.5}, {"reward": None, "id": 2.0, "log": ["é"]}, "loading\r\n"],
        "compiler/rewards/programs.lua",
    ),
    "samples": (
        lambda _: [
            {"step": 1, "example": 0, "answer_ids": [3, 4], "answer": TEXT, "rewards": {"a": 1, "b": None}}
        ],
        "compiler/rewards/samples.lua",
    ),
    "run_state": (lambda folder: [(folder / "out/recipe/run.json").read_bytes()], "compiler/review/run.lua"),
    "hub_answers": (hub_seeds, "compiler/hub/upload.lua compiler/hub/lfs.lua compiler/hub/api.lua"),
    "mlflow_answers": (mlflow_seeds, "compiler/hub/mlflow.lua"),
}


def words_of(patterns):
    paths = [path for pattern in patterns.split() for path in ROOT.glob(pattern)]
    code = "".join(re.sub(r"(--|//).*", "", path.read_text()) for path in paths)
    return sorted(set(re.findall(r"[A-Za-z_]\w{1,40}", code, re.ASCII)))


def write_project(folder):
    """What all the targets share."""
    small = {"num_hidden_layers": 2, "intermediate_size": 64, "tie_word_embeddings": True}
    project = Project(folder, make_rows(6, longest=12), adapter={"modules": ("q_proj", "up_proj")}, **small)
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    for name, settings in PLANS.items():
        run_transparent("qlc", "compile", "recipe.lua", "-o", f"{name}.bin", *set_flags(settings), cwd=folder)
    run_transparent("qlrun", "plan.bin", "--stop-after", "1", cwd=folder)
    (folder / "shards").mkdir()
    for name in ("one", "two"):
        save_tensors(
            folder / f"shards/{name}.safetensors", {name: min(project.start.values(), key=len)[:2, :3]}
        )
    for number, design in enumerate(tokenizer_designs()):
        (folder / f"tokenizers/{number}").mkdir(parents=True)
        write_rows(folder / f"tokenizers/{number}/tokenizer.json", [design])
    write_rows(folder / "variables.json", [{"messages": CHAT, "tools": TOOLS, "bos_token": "<s>"}])
    shutil.copy(Path(__file__).with_name("targets.lua"), folder)


def write_target(project, name, folder):
    """A copy of the project, with the target's seeds and words."""
    shutil.copytree(project, folder)
    seeds, sources = TARGETS[name]
    (folder / "corpus").mkdir()
    for number, seed in enumerate(seeds(folder)):
        seed = json.dumps(seed) if isinstance(seed, dict | list) else seed
        (folder / f"corpus/{number}").write_bytes(seed.encode() if isinstance(seed, str) else seed)
    words = words_of(sources)
    write_rows(folder / "words.json", [words])
    (folder / "words.dict").write_text("".join(f'"{word}"\n' for word in words))
