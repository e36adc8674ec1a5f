"""Mixtures whose experts several ranks divide, for CPU ranks and for ranks rehearsed on a GPU."""

from support.layouts import project_for

EXPERT_LAYOUTS = {
    "expert 2": {"expert": 2},
    "expert 4": {"expert": 4},
    "data 2 x expert 2": {"data": 2, "expert": 2},
    "shard 2 x expert 2": {"shard": 2, "expert": 2},
    "context 2 x expert 2": {"context": 2, "expert": 2},
    "expert 2 x pipeline 2": {"expert": 2, "pipeline": 2},
}


def mixture_for(folder, loss, family="qwen3_moe"):
    """Among four ranks, a group of NF4's scales lies across two in down_proj, and not in gate_up_proj."""
    if family in ("mixtral", "gpt_oss", "granitemoe"):
        return project_for(folder, loss, family=family, num_local_experts=8, intermediate_size=64)
    return project_for(folder, loss, family=family, num_experts=8, moe_intermediate_size=64)
