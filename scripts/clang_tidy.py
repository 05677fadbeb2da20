"""Runs clang-tidy on everything that a build compiles.

Most of a file's time goes to its headers, so by default each target's files are checked as one. They are joined as
text, and not included, because some checks look only at the main file.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# How many states the static analyzer explores for each function. Its own default, which --deep keeps, is 225,000.
QUICK_ANALYSIS = ["-Xclang", "-analyzer-config", "-Xclang", "max-nodes=10000"]


@dataclass
class Unit:
    sources: list[Path]
    flags: list[str]

    def size(self) -> int:
        return sum(source.stat().st_size for source in self.sources)

    def locate(self, line: int) -> str:
        """Where a line of the joined file came from."""
        for source in self.sources:
            if line <= (length := source.read_bytes().count(b"\n")):
                break
            line -= length
        return f"{source}:{line}"


def units_of(build: Path) -> Iterator[Unit]:
    for entry in json.loads((build / "compile_commands.json").read_text()):
        sources = [Path(entry["file"])]
        if sources[0].parent.name == "Unity":
            sources = [Path(name) for name in re.findall(r'#include "(.*)"', sources[0].read_text())]
        if "nanobind" not in sources[0].parts:
            arguments = shlex.split(entry["command"])
            flags = arguments[1 : arguments.index("-o")]
            yield Unit(sources, [flag for flag in flags if not flag.startswith("--param")])  # only g++ knows those


def join(unit: Unit, folder: Path) -> Path:
    """The joined file gets copies of the .clang-tidy files above its sources."""
    first = unit.sources[0].relative_to(ROOT)
    joined = folder / first
    joined.parent.mkdir(parents=True, exist_ok=True)
    joined.write_bytes(b"".join(source.read_bytes() for source in unit.sources))
    for parent in first.parents:
        if (settings := ROOT / parent / ".clang-tidy").exists():
            shutil.copy(settings, folder / parent)
    return joined


def check(program: str, unit: Unit, file: Path) -> bool:
    command = [program, "--quiet", str(file), "--", *unit.flags]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace")
    report = re.sub(r"(?m)^\d+ warnings? generated\.\n", "", result.stdout)
    report = re.sub(rf"{re.escape(str(file))}:(\d+)", lambda match: unit.locate(int(match[1])), report)
    print(report, end="", flush=True)
    return result.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", help="the clang-tidy to run")
    parser.add_argument("build", type=Path, help="the build folder")
    parser.add_argument("--deep", nargs="*", type=Path, metavar="PATH", help="check each file alone, and in full depth")
    options = parser.parse_args()

    build = options.build.resolve()
    units = sorted(units_of(build), key=Unit.size, reverse=True)
    if options.deep is None:
        jobs = [(Unit(unit.sources, unit.flags + QUICK_ANALYSIS), join(unit, build / "tidy")) for unit in units]
    else:
        wanted = [path.resolve() for path in options.deep] or [ROOT]
        jobs = [
            (Unit([source], unit.flags), source)
            for unit in units
            for source in unit.sources
            if any(source.is_relative_to(path) for path in wanted)
        ]
    if not jobs:
        parser.error("the build compiles no such file")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(lambda job: check(options.program, *job), jobs))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
