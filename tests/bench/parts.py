"""Divides the benchmark into parts of under ten minutes, and merges their results.

A case stays in one part with all of its peers, so that each speed-up comes from one card.
"""

from bench.cases import CASES, OURS

# Generous estimates for an H100. What is left of ten minutes is for the peers' imports and checkpoints.
PART_S, OURS_S, PEER_S, SAMPLING_PEER_S = 420, 20, 30, 320
TAKES_LONGER_S = {"70b": 100, "generate-64": 40, "generate-256": 100, "grpo": 50, "grpo-tight": 90}
# Unsloth compiles these models' blocks before its first step, which fills a part.
COMPILES_SLOWLY = ("qwen3.5", "gemma", "qwen3-30b", "gpt-oss")


def seconds_for(case):
    peer_s = PART_S if case.model.startswith(COMPILES_SLOWLY) else PEER_S
    peer_s = SAMPLING_PEER_S if case.loss == "grpo" else peer_s
    return TAKES_LONGER_S.get(case.name, OURS_S) + peer_s * len(case.recompute)


def divide():
    """Gives the names of each part's cases."""
    parts, left_s = [], 0
    for case in CASES.values():
        if seconds_for(case) > left_s:
            parts.append([])
            left_s = PART_S
        parts[-1].append(case.name)
        left_s -= seconds_for(case)
    return parts


def merge(runs):
    """Gives one run's record. A case that several hold is taken whole from the last of them."""
    merged = {"date": max(run["date"] for run in runs), "card": runs[0]["card"], "parts": len(runs)}
    versions, by_case = {}, {}
    for run in runs:
        if run["card"] != merged["card"]:
            raise ValueError(f"the parts ran on unlike cards: {merged['card']} and {run['card']}")
        for stack, installed in run["versions"].items():
            if versions.setdefault(stack, installed) != installed:
                what = "commits" if stack == OURS else "packages"
                raise ValueError(f"the parts ran {stack} with different {what}")
        for name in {result["case"] for result in run["results"]}:
            by_case[name] = [result for result in run["results"] if result["case"] == name]
    results = [result for name in CASES for result in by_case.get(name, [])]
    return merged | {"versions": versions, "results": results}
