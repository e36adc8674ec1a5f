"""Checks the direction of includes and requires: a folder may use only itself and those before it."""

import re
import sys
from pathlib import Path

ORDER = {
    "kernels": "",
    "runtime": "base format device cluster exec batch store serve train",
    "compiler": "host recipe hub text losses data rewards graph models adapters passes hardware job planner "
    "plan review serve export commands",
}
FOLDERS = [f"{top}/{name}" for top, names in ORDER.items() for name in [*names.split(), ""]]
SOURCES = {".c", ".h", ".cpp", ".cu", ".cuh", ".lua"}


def folder_of(path):
    """A file that lies beside the folders, such as main.c, comes after them all."""
    top, *rest = Path(path).parts
    return f"{top}/{rest[0]}" if ORDER[top] and len(rest) > 1 else f"{top}/"


def used_folders(line, natives):
    for header in re.findall(r'#include "((?:kernels|runtime|compiler)/[^"]+)"', line):
        yield folder_of(header)
    for module in re.findall(r'\brequire[ (]"([\w.]+)"', line):
        if module.startswith("native."):
            yield natives[module]
        elif module not in ("stdlib", "lpeg"):
            yield "compiler/" + module.split(".")[0]


def violations(root):
    texts = {
        path.relative_to(root): path.read_text()
        for top in ORDER
        for path in sorted((root / top).rglob("*"))
        if path.suffix in SOURCES
    }
    natives = {
        f"native.{name}": folder_of(path)
        for path, text in texts.items()
        for name in re.findall(r"^int native_open_(\w+)\(", text, re.MULTILINE)
    }
    for path, text in texts.items():
        own = folder_of(path)
        if own not in FOLDERS:
            yield f"{path}: {own} has no place in .ci/layers.py"
            continue
        for number, line in enumerate(text.splitlines(), 1):
            for used in used_folders(line, natives):
                if used not in FOLDERS[: FOLDERS.index(own) + 1]:
                    yield f"{path}:{number}: {own} may not use {used}"


if __name__ == "__main__":
    sys.exit("\n".join(violations(Path(sys.argv[1]))) or 0)
