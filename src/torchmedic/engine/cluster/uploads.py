"""The user's files that travel with a share, and where they are put on a host."""

import ast
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from torchmedic.checkpoints.shards import find_checkpoint
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import GIB, format_size
from torchmedic.engine.workloads import data_files
from torchmedic.workloads.workload import Workload, packages_above, target_file

# They pass through the memory of this process, of the scheduler and of a Dask worker.
MAX_LUGGAGE_BYTES = 4 * GIB


def _module_files(name: str, roots: Iterable[Path]) -> Iterator[Path]:
    """The files that importing `name` could run, its packages' included."""
    for place in roots:
        for part in filter(None, name.split(".")):
            place = place / part
            yield from filter(Path.is_file, [place / "__init__.py", Path(f"{place}.py")])


def _imports(file: Path, roots: list[Path]) -> Iterator[Path]:
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # The worker that imports it will say what is wrong.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                yield from _module_files(alias.name, roots)
        elif isinstance(node, ast.ImportFrom):
            places = list(file.parents[node.level - 1 : node.level]) if node.level else roots
            for alias in node.names:
                yield from _module_files(f"{node.module or ''}.{alias.name}", places)


def _target_files(target: str) -> set[Path]:
    """A saved model, a Hugging Face folder, or source files with the local ones they import."""
    file, roots = target_file(target), [Path.cwd()]
    if target.startswith("hf:"):
        return {path for path in Path(target[3:]).glob("*") if path.is_file()}
    if file and file.suffix != ".py":
        return {file}
    if file:
        packages = packages_above(file := file.resolve())
        roots += [file.parent, *(folder.parent for folder in packages[-1:])]
        waiting = [file, *(folder / "__init__.py" for folder in packages)]
    else:
        waiting = list(_module_files(target.rpartition(":")[0], roots))
    found: set[Path] = set()
    while waiting:
        if (source := waiting.pop()) not in found:
            found.add(source)
            waiting += _imports(source, roots)
    return found


def _matrix(workload: Workload) -> str:
    """The file that the sparse study may take."""
    return str(workload.params.get("matrix") or "") if workload.target == "sparse" else ""


def pack(workloads: Iterable[Workload]) -> dict[str, bytes]:
    """The contents of each file, by its absolute path."""
    named = {(w.target, w.data, w.weights, w.replay, _matrix(w)) for w in workloads}
    files: set[Path] = set()
    for target, data, weights, replay, matrix in named:
        files |= _target_files(target)
        files |= {Path(name) for name in (replay, matrix) if name}
        if data:
            files.update(data_files(target, Path(data)))
        if weights:
            files.update(find_checkpoint(Path(weights)).files)
    if (size := sum(file.stat().st_size for file in files)) > MAX_LUGGAGE_BYTES:
        raise TorchmedicError(
            f"--cluster would send {format_size(size)} of files to each host; "
            f"the limit is {format_size(MAX_LUGGAGE_BYTES)}",
            "let the target's function load them from storage that the hosts share",
        )
    return {str(file.parent.resolve() / file.name): file.read_bytes() for file in files}


def mirrored(root: Path, path: Path) -> Path:
    """Files keep their whole paths below `root`, and so their places relative to each other."""
    return root / path.relative_to(path.anchor)


def unpack(files: dict[str, bytes], root: Path) -> None:
    for name, content in files.items():
        path = mirrored(root, Path(name))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def portable(workload: Workload) -> Workload:
    """With paths that are relative to the current folder, which a host mirrors too."""

    def relative(name: str, follow: bool = False) -> str:
        path = Path(name).resolve() if follow else Path(name).parent.resolve() / Path(name).name
        return name and os.path.relpath(path)

    target = workload.target
    if file := target_file(target):
        source = file.suffix == ".py"
        target = relative(str(file), source) + (f":{target.rpartition(':')[2]}" if source else "")
    elif target.startswith("hf:") and Path(target[3:]).is_dir():
        target = f"hf:{relative(target[3:], True)}"
    if matrix := _matrix(workload):
        workload = replace(workload, params=workload.params | {"matrix": relative(matrix)})
    files = {key: relative(getattr(workload, key)) for key in ("data", "weights", "replay")}
    return replace(workload, target=target, label=workload.name, **files)  # type: ignore[arg-type]
