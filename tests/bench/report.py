"""Turns the results of a run, or of its parts, into the manual's table: python -m bench.report RESULTS...

The whole table is replaced, so it never holds figures from two commits or kinds of card.
"""

import argparse
import json
import statistics
from pathlib import Path

from bench import parts
from bench.cases import CASES, GRPO_GROUP, OURS, STACKS
from support.programs import ROOT

PAGE = ROOT / "docs/reference/performance.md"
BEGIN, END = "<!-- bench:begin -->", "<!-- bench:end -->"
GIB = 2**30
HEADINGS = ["Case", "Step", "Limit, GiB", "Stack", "Recompute", "tokens/s", "Peak, GiB", "qlc's speed-up"]
ALIGNMENT = ["---", "---", "---:", "---", "---", "---:", "---:", "---:"]
COMMON_PACKAGES = ["torch", "triton", "transformers", "peft", "bitsandbytes"]
# The page names these. results.json holds all that are installed.
PACKAGES = {
    OURS: ["commit"],
    "unsloth": ["unsloth", "unsloth-zoo", "xformers", "flash-attn", *COMMON_PACKAGES],
    "liger": ["liger-kernel", *COMMON_PACKAGES],
    "plain": ["trl", *COMMON_PACKAGES],
}


def tokens_per_s(result):
    case = CASES[result["case"]]
    paces = [seconds / case.step_tokens[step] for step, seconds in enumerate(result["steps_s"])]
    return 1 / statistics.median(paces[case.warmup_steps :] or paces)


def memory_cell(result):
    if result["peak_bytes"] is None:
        return "not measured"
    peak_gib = result["peak_bytes"] / GIB
    return f"{peak_gib:.2f}" + (" (over)" if peak_gib > result["limit_gib"] else "")


def figure_cells(result, ours):
    if "error" in result:
        cause = result["error"].replace("|", "\\|").replace("`", "'")
        return [f"failed: `{cause}`", "", ""]
    comparable = ours is not None and ours is not result and "error" not in ours
    ratio = f"{tokens_per_s(ours) / tokens_per_s(result):.2f}x" if comparable else ""
    if ratio and CASES[result["case"]].uneven:
        ratio = "[see below](#unsloth-on-uneven-rows)"  # one batching in one run would flatter qlc
    speed, case = f"{tokens_per_s(result):,.0f}", CASES[result["case"]]
    if case.loss == "grpo":
        speed += f" ({case.step_tokens[0] / tokens_per_s(result):.1f} s a step)"
    return [speed, memory_cell(result), ratio]


def case_rows(name, by_stack):
    for index, result in enumerate(by_stack[stack] for stack in STACKS if stack in by_stack):
        rows = f"{result['rows']}" + {"orpo": " pairs", "grpo": f" x {GRPO_GROUP}"}.get(CASES[name].loss, "")
        length = "uneven" if CASES[name].uneven else f"{result['length']:,}"
        case = [f"`{name}`", f"{rows} x {length}", f"{result['limit_gib']:g}"]
        sampler = f", TRL with {result['sampler']}" if "sampler" in result else ""
        stack = [result["stack"] + sampler, result.get("recompute", "planned")]
        yield [*(["", "", ""] if index else case), *stack, *figure_cells(result, by_stack.get(OURS))]


def version_lines(versions):
    for stack in STACKS:
        known = versions.get(stack, {})
        if listed := [f"{name} {known[name]}" for name in PACKAGES[stack] if name in known]:
            yield f"- {stack}: {', '.join(listed)}"


def render(run):
    rows, absent = [HEADINGS, ALIGNMENT], []
    for name, case in CASES.items():
        by_stack = {result["stack"]: result for result in run["results"] if result["case"] == name}
        rows += case_rows(name, by_stack)
        if missing := [stack for stack in case.stacks if stack not in by_stack]:
            absent.append(f"`{name}` ({', '.join(missing)})" if by_stack else f"`{name}`")
    card = run["card"]
    when = (
        f"on {run['date']}"
        if run.get("parts", 1) == 1
        else f"in {run['parts']} parts, ending on {run['date']}"
    )
    paragraphs = [
        f"One run {when}: {card['name']} at {card['power_limit_w']} W, driver {card['driver']}.",
        "\n".join(f"| {' | '.join(row)} |" for row in rows),
        f"Not part of this run: {', '.join(absent)}." if absent else "",
        "\n".join(version_lines(run["versions"])),
    ]
    return "\n\n".join(filter(None, paragraphs))


def publish(run, page):
    before, _, rest = page.read_text().partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise ValueError(f"{page} has no {BEGIN} followed by {END}")
    page.write_text(f"{before}{BEGIN}\n{render(run)}\n{END}{after}")


def main():
    parser = argparse.ArgumentParser(prog="bench.report", description="Put one run's table into the docs.")
    parser.add_argument("results", type=Path, nargs="+", help="a run's results.json, or its parts' files")
    parser.add_argument("--page", type=Path, default=PAGE, help="performance.md by default")
    options = parser.parse_args()
    try:
        publish(parts.merge([json.loads(path.read_text()) for path in options.results]), options.page)
    except (json.JSONDecodeError, KeyError, TypeError):
        parser.exit(1, f"{parser.prog}: not a run's results: {', '.join(map(str, options.results))}\n")
    except (OSError, ValueError) as error:
        parser.exit(1, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
