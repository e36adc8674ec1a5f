"""Real configs: each compiles with its published parameter count."""

import json
import re

import pytest
from support.programs import SAMPLES, qlc

CONFIGS = sorted(SAMPLES.glob("configs/*/config.json"))
RECIPE = """
return recipe {
  model = model { %s, weights = "random" },
  data = synthetic { examples = 2, length = 512 },
  hardware = gpus "H100",
}
"""


def published_parameters(path):
    row = re.escape(f"| {path.relative_to(SAMPLES)} |") + r".*\| ([\d,]+) parameters"
    return int(re.search(row, (SAMPLES / "SOURCES.md").read_text())[1].replace(",", ""))


@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.parent.name)
def test_sample_config(tmp_path, path):
    (tmp_path / "recipe.lua").write_text(RECIPE % json.dumps(str(path.parent)))
    qlc("compile", "recipe.lua", cwd=tmp_path)
    summary = json.loads(qlc("explain", "plan.bin", "--json", cwd=tmp_path).stdout)
    assert summary["fits"] and summary["parameters"]["total"] == published_parameters(path)


def test_gpt_oss_120b_fits_one_h100(tmp_path):
    """It is the 20B with more layers and experts."""
    small = SAMPLES / "configs/gpt-oss-20b/config.json"
    if not small.exists():
        pytest.skip("needs the samples")
    config = json.loads(small.read_text())
    config |= {"num_hidden_layers": 36, "num_local_experts": 128}
    config["layer_types"] = config["layer_types"][:2] * 18
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "recipe.lua").write_text(RECIPE % '"./"')
    summary = json.loads(qlc("explain", "recipe.lua", "--json", cwd=tmp_path).stdout)
    assert summary["fits"] and summary["parameters"]["total"] == 116_829_156_672
