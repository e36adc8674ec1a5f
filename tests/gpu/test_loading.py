"""Tensors larger than the staging ring reach the GPU whole, whatever type the files hold them in."""

import numpy as np
import pytest
from support.programs import HAS_GPU
from support.tiny_model import Project, make_rows

pytestmark = pytest.mark.skipif(not HAS_GPU, reason="needs a GPU and qlc-cuda.so")

# In fp32 the embeddings and the head take 94 MiB each, and the ring has four slots of 16.
LARGE = {"vocab_size": 48000, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_large_tensors_load_as_on_the_cpu(tmp_path, dtype):
    project = Project(tmp_path, rows=make_rows(8, vocabulary=48000), dtype=dtype, shards=2, **LARGE)
    expected = project.train("hardware=cpu", name="cpu").series("loss")
    for on_host in ("true", "false"):
        settings = ("hardware=local", "precision=fp32", f"execution.host_embeddings={on_host}")
        np.testing.assert_allclose(project.train(*settings, name=on_host).series("loss"), expected, rtol=1e-5)
