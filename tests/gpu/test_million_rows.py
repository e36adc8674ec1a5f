"""A micro-batch of a million tokens, with over 2^31 elements in a value, gives small ones' gradient."""

import numpy as np
import pytest
from support.programs import HAS_GPU
from support.tiny_model import Project, first_step

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and qlc-cuda.so")

ROWS, LENGTH = 1 << 20, 1024
JOB = (f"data=synthetic{{examples={ROWS // LENGTH},length={LENGTH}}}", f"train.global_batch={ROWS // LENGTH}")
JOB += ("hardware=local", "precision=bf16", "execution.offload=false")
WIDE = {"head_dim": 128, "num_attention_heads": 34, "intermediate_size": 2176, "hidden_size": 128}
RECURRENT = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "hidden_size": 128}
RECURRENT |= {"linear_num_key_heads": 6, "linear_num_value_heads": 6}
MODELS = {
    "llama": WIDE | {"num_hidden_layers": 1},
    "qwen3_5 text": RECURRENT,
    "qwen3_moe": {"num_hidden_layers": 1, "hidden_size": 1088, "head_dim": 64, "moe_intermediate_size": 1088},
}


@pytest.mark.parametrize("family", MODELS)
def test_no_index_overflows(tmp_path, family):
    project = Project(tmp_path, adapter={"dropout": 0.1, "rank": 8}, family=family, **MODELS[family])
    whole = (*JOB, f"execution.micro_batch_tokens={ROWS}", f"execution.mlp_rows={ROWS}")
    if project.explain("hardware=local")["devices"][0]["capacity_bytes"] < 70 << 30:
        pytest.skip("the GPU has too little memory")
    line, gradient = first_step(project, *whole)
    expected_line, expected = first_step(project, *JOB, "execution.micro_batch_tokens=16384")
    distances = [
        np.linalg.norm(gradient[key] - values) / np.linalg.norm(values) for key, values in expected.items()
    ]
    print(f"{family}: the farthest gradient is {max(distances):.1e} away")
    assert line["loss"] == pytest.approx(expected_line["loss"], rel=1e-4) and max(distances) < 0.05
