"""Runs the benchmarks, and writes docs/benchmarks.md and its chart: write_page.py FOLDER

The page names each command in a comment, and what the command prints goes below that. FOLDER keeps
each output as it is finished, so a run that was stopped goes on from there.
"""

import platform
import re
import shlex
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

from torchmedic.core.machine import cpu_name

HERE = Path(__file__).resolve().parent
PAGE, CHART = HERE.parent / "docs/benchmarks.md", HERE.parent / "docs/peers.svg"
SECTION = re.compile(r"(<!-- (\w+)(?:: (.*))? -->\n)(?s:.*?)(<!-- end -->)")
PACKAGES = "torch", "transformers", "onnxruntime", "openvino", "nncf", "ncnn"


def machine() -> str:
    versions = ", ".join(f"{name} {version(name)}" for name in PACKAGES)
    return f"{cpu_name()}, with Python {platform.python_version()}, {versions}."


def output(name: str, command: str, folder: Path) -> str:
    """A script that has missed a target says so, and may exit with 1 for it."""
    kept = folder / f"{name}.md"
    if not kept.exists():
        script, *words = (str(folder) if w == "FOLDER" else w for w in shlex.split(command))
        arguments = [sys.executable, HERE / script, *words]
        done = subprocess.run(arguments, capture_output=True, text=True, check=False)
        if not done.stdout.strip() or "Traceback" in done.stderr:
            sys.exit(f"{command} failed:\n{done.stderr}")
        kept.write_text(done.stdout)
    return kept.read_text().strip()


def main(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)

    def fill(section: re.Match[str]) -> str:
        start, name, command, end = section.groups()
        return f"{start}\n{output(name, command, folder) if command else machine()}\n\n{end}"

    PAGE.write_text(SECTION.sub(fill, PAGE.read_text(encoding="utf-8")), encoding="utf-8")
    chart = [sys.executable, HERE / "peers/chart.py", folder, folder / "programs.md", CHART]
    subprocess.run(chart, check=True)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    main(Path(sys.argv[1]).resolve())
