"""Memory and time of sparse storage and of the matrix product, in torch, SciPy and MXNet."""

import math
from pathlib import Path
from typing import Any

from torchmedic.catalog.knobs.platform import find_interpreter
from torchmedic.catalog.studies import Option, Study, Values, one_of, several, size
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.files import existing_file
from torchmedic.records.bench_case import BenchCase
from torchmedic.records.run import Knobs
from torchmedic.workloads.workload import Workload

_MXNET_ENVIRONMENT = Path(".venv-mxnet")
_SIDES = ("lhs_row_dim", "lhs_col_dim", "rhs_col_dim", "transpose_lhs", "only_storage", "massif")


def _density(value: Any, flag: str) -> float:
    try:
        number = float(str(value).strip().removesuffix("%")) / (100 if "%" in str(value) else 1)
    except ValueError:
        number = math.nan
    if not 0 <= number <= 1:
        raise TorchmedicError(f"{flag} {value!r} is not a density", "give a number from 0 to 1")
    return number


def _file(value: Any, flag: str) -> str:
    return str(existing_file(Path(value), flag).absolute())


def _interpreter(values: Values, backend: str) -> Knobs:
    if backend != "mxnet":
        return {}
    if not (values["mxnet_python"] or _MXNET_ENVIRONMENT.is_dir()):
        raise TorchmedicError(
            "--backend mxnet needs an environment of its own, since MXNet needs an old NumPy",
            "build one with make mxnet, and name it with --mxnet-python PATH",
        )
    return {"python": find_interpreter(values["mxnet_python"] or _MXNET_ENVIRONMENT, "MXNet's")}


def _case(values: Values, density: float | None, pattern: str, stypes: list[str]) -> BenchCase:
    rhs = "default" if values["only_storage"] else values["rhs_stype"]
    pairs = dict.fromkeys([("default", "default"), *((lhs, rhs) for lhs in stypes)])
    variants: list[Knobs] = [
        {"backend": backend, "lhs": lhs, "rhs": right} | _interpreter(values, backend)
        for backend in values["backend"]
        for lhs, right in pairs
    ]
    params = {name: values[name] for name in _SIDES} | {"density": density, "pattern": pattern}
    params |= {"matrix": values["matrix"], "rhs_stype": rhs}
    params["rhs_density"] = density if values["rhs_density"] is None else values["rhs_density"]
    label = Path(values["matrix"]).name if density is None else f"{pattern}, density {density:.12g}"
    workload = Workload("sparse", params=params, seed=values["seed"])
    return BenchCase(label, workload, variants, "sparse")


def _cases(values: Values) -> list[BenchCase]:
    stypes = values["lhs_stype"]
    if values["matrix"]:
        return [_case(values, None, "file", stypes)]
    # Whole rows make another matrix than scattered entries do.
    groups = {
        values["distribution"]: [stype for stype in stypes if stype != "row_sparse"],
        "whole rows": [stype for stype in stypes if stype == "row_sparse"],
    }
    return [
        _case(values, density, pattern, group)
        for pattern, group in groups.items()
        for density in sorted(values["density"])
        if group
    ]


_LHS, _RHS = ("csr", "coo", "default", "row_sparse"), ("default", "row_sparse")
_BACKENDS, _SPREADS = ("torch", "scipy", "mxnet"), ("uniform", "powerlaw")

STUDY = Study(
    "sparse",
    __doc__,
    _cases,
    [
        Option("lhs_row_dim", "The left side's rows.", "N", 4096, size),
        Option("lhs_col_dim", "The left side's columns.", "N", 20000, size),
        Option("rhs_col_dim", "The right side's columns.", "N", 64, size),
        Option("density", "Several give the break-even.", "D,..", 0.01, several(_density)),
        Option(
            "rhs_density", "Of a row_sparse right side. Default: --density.", "D", None, _density
        ),
        Option("lhs_stype", f"Of {', '.join(_LHS)}.", "TYPE,..", "csr", several(one_of(*_LHS))),
        Option("rhs_stype", "default (dense) or row_sparse.", "TYPE", "default", one_of(*_RHS)),
        Option("distribution", "uniform or powerlaw.", "NAME", "uniform", one_of(*_SPREADS)),
        Option("matrix", "The left side, as Matrix Market or SciPy .npz.", "FILE", None, _file),
        Option("transpose_lhs", "Multiply by the left side's transpose."),
        Option("only_storage", "Build the left side alone."),
        Option(
            "backend", "Of torch, scipy, mxnet.", "NAME,..", "torch", several(one_of(*_BACKENDS))
        ),
        Option("mxnet_python", "The interpreter that has MXNet.", "PATH", None, find_interpreter),
        Option("num_omp_threads", "The same as --threads. Default: 1.", "N", None, size),
        Option("massif", "Also read the whole worker's heap peak from Valgrind Massif."),
    ],
    quick={"lhs_row_dim": 256, "lhs_col_dim": 1000, "rhs_col_dim": 16},
    shared={"threads": 1},
)
