"""The planner sweep's recipes."""

import json
import random
from dataclasses import dataclass

from support.tiny_model import CONFIG, write_rows
from support.tiny_tokenizer import write_tokenizer

# Warm-up and timed steps. Uneven batches keep meeting cuBLASLt kernels that CUDA has yet to load.
EVEN_STEPS, UNEVEN_STEPS = (2, 5), (10, 10)
SHAPE_KEYS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "tie_word_embeddings",
)
MODELS = {
    "7M": (4000, 256, 1024, 5, 4, 2, False),
    "40M": (32000, 512, 1408, 8, 8, 4, True),
    "0.4B": (49152, 1024, 2816, 28, 16, 8, True),
    "1.1B": (32000, 2048, 5632, 22, 32, 4, False),
    "3B": (128256, 3072, 8192, 28, 24, 8, True),
    "7B": (32000, 4096, 11008, 32, 32, 32, False),
    "8B": (128256, 4096, 14336, 32, 32, 8, False),
    "13B": (32000, 5120, 13824, 40, 40, 40, False),
}


@dataclass(frozen=True)
class Recipe:
    model: str
    batch: int
    length: int
    memory: str
    lora: str = ""
    others: str = ""
    shortest: int = 0  # if set, rows are of uneven length, have prompts, and some are held out
    checkpoint: bool = False

    @property
    def name(self):
        lengths = f"{self.shortest}-{self.length}" if self.shortest else self.length
        return f"{self.model}-{self.batch}x{lengths}-{self.memory}"

    @property
    def timed_steps(self):
        return (UNEVEN_STEPS if self.shortest else EVEN_STEPS)[1]

    @property
    def steps(self):
        return sum(UNEVEN_STEPS if self.shortest else EVEN_STEPS)

    def write_data(self, folder):
        """Gives the recipe's `data`."""
        if not self.shortest:
            return f"synthetic {{ examples = {self.steps * self.batch}, length = {self.length} }}"
        draw, rows = random.Random(self.name), []
        for _ in range(self.steps * self.batch + 2):
            ids = draw.choices(range(MODELS[self.model][0]), k=draw.randint(self.shortest, self.length))
            prompt = len(ids) // 3
            rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
        write_rows(folder / "rows.jsonl", rows)
        return f'dataset {{ "rows.jsonl", max_length = {self.length}, holdout = 2 }}'

    def write(self, folder, on_cpu):
        write_tokenizer(folder / "model")
        shape = dict(zip(SHAPE_KEYS, MODELS[self.model], strict=True))
        config = {**CONFIG, **shape, "dtype": "bfloat16", "max_position_embeddings": 8192}
        (folder / "model/config.json").write_text(json.dumps(config))
        hardware = "cpu {" if on_cpu else 'gpus { "H100",'
        (folder / "recipe.lua").write_text(f"""return recipe {{
  model = model {{ "./model", weights = "random" }},
  adapters = {{ lora {{ {self.lora} }} }},
  data = {self.write_data(folder)},
  train = {{ global_batch = {self.batch}, save_every = {self.steps - self.checkpoint} }},
  hardware = {hardware} memory = "{self.memory}" }},
  output = "out",
  {self.others}
}}
""")


def pins(text):
    return f"execution = {{ {text} }}"


UNQUANTIZED = 'quant = "none"'
SINGLE_QUANT = "quant = nf4 { double_quant = false }"
QUERY_VALUE = 'targets = { "q_proj", "v_proj" }'
ATTENTION = 'targets = { "self_attn.*" }'
UPPER_MLPS = 'targets = { "layers[16:].mlp.*" }'
ON_DEVICE = pins("offload = false, stream_weights = false, host_embeddings = false")

ON_GPU = [
    Recipe("0.4B", 32, 512, "4GiB", "rank = 8", checkpoint=True),
    Recipe("0.4B", 2, 8192, "24GiB", "rank = 32, dropout = 0.05", checkpoint=True),
    Recipe("0.4B", 48, 768, "16GiB", others=UNQUANTIZED, shortest=32, checkpoint=True),
    Recipe("1.1B", 6, 2048, "5GiB", checkpoint=True),
    Recipe("1.1B", 48, 256, "79GiB", f"rank = 8, {QUERY_VALUE}", checkpoint=True),
    Recipe("1.1B", 16, 1536, "8GiB", "rank = 32, dropout = 0.1", shortest=128, checkpoint=True),
    Recipe("1.1B", 2, 4096, "32GiB", others=pins("fuse = false"), checkpoint=True),
    Recipe("1.1B", 8, 768, "6GiB", "rank = 128", pins("offload = true, micro_batch_tokens = 3072")),
    Recipe("3B", 6, 1024, "4GiB", "rank = 8", checkpoint=True),
    Recipe("3B", 1, 8192, "10GiB", ATTENTION, SINGLE_QUANT, checkpoint=True),
    Recipe("3B", 16, 1024, "20GiB", "dropout = 0.05", shortest=64),
    Recipe("3B", 4, 1536, "12GiB", others=pins('recompute = "all", mlp_rows = 2048, head_rows = 512')),
    Recipe("7B", 8, 512, "8GiB", f"rank = 8, {QUERY_VALUE}", checkpoint=True),
    Recipe("7B", 1, 4096, "16GiB", "rank = 32", ON_DEVICE),
    Recipe("7B", 4, 4096, "79GiB", others=UNQUANTIZED),
    Recipe("7B", 6, 1536, "24GiB", "dropout = 0.1", shortest=256),
    Recipe("8B", 1, 6144, "14GiB", "rank = 8", ON_DEVICE),
    Recipe("8B", 12, 384, "48GiB", UPPER_MLPS, checkpoint=True),
    Recipe("8B", 3, 1024, "5GiB", "rank = 4"),
    Recipe("8B", 12, 1280, "72GiB", "rank = 32", UNQUANTIZED),
    Recipe("13B", 2, 1536, "12GiB", f"rank = 8, {ATTENTION}"),
    Recipe("13B", 1, 8192, "78GiB", "rank = 8", UNQUANTIZED),
    Recipe("13B", 8, 768, "40GiB", f"rank = 64, {QUERY_VALUE}", shortest=128),
    Recipe("13B", 5, 2304, "79GiB", "rank = 4", UNQUANTIZED),
]

ON_CPU = [
    Recipe("7M", 2, 64, "1GiB", checkpoint=True),
    Recipe("7M", 8, 384, "200MiB", "dropout = 0.1", shortest=32, checkpoint=True),
    Recipe("7M", 1, 2048, "2GiB", others=pins("offload = true, stream_weights = true"), checkpoint=True),
    Recipe("40M", 1, 256, "300MiB", "rank = 64", 'precision = "bf16"', checkpoint=True),
    Recipe("40M", 2, 768, "1GiB", others=f"{UNQUANTIZED}, {pins('fuse = false')}", checkpoint=True),
]
