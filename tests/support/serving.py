"""Runs qlc eval, generate and export in a tiny project, and reads what they give."""

import json
import re

from support.programs import qlc, set_flags

# Scores or samples the project's starting adapter as though training had left it.
START = ("--adapter", "adapter=start")


def evaluate(project, *flags, settings=(), subject="recipe.lua"):
    return json.loads(qlc("eval", subject, "--json", *flags, *set_flags(settings), cwd=project.folder).stdout)


def generate(project, *flags, settings=(), subject="recipe.lua"):
    """A dictionary for each prompt."""
    output = qlc("generate", subject, "--json", *flags, *set_flags(settings), cwd=project.folder).stdout
    return [json.loads(line) for line in output.split("\n")[:-1]]


def export(project, destination, *flags, settings=(), subject="recipe.lua"):
    qlc("export", subject, destination, *flags, *set_flags(settings), cwd=project.folder)
    return project.folder / destination


def least_memory(project, *arguments):
    """The cap under which only the smallest program fits: on a GPU, one that streams its weights."""
    refusal = qlc(*arguments, "--memory", "1MiB", cwd=project.folder, status=3).stderr
    return "--memory", f"{float(re.search(r'at least ([0-9.]+) MiB', refusal)[1]) + 0.1:.1f}MiB"


def answers(lines):
    return [line["answer_ids"] for line in lines]
