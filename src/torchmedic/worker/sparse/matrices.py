"""The sparse study's matrices: made once, without a dense form, and saved for every backend."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import format_size
from torchmedic.records.protocol.sparse import PrepareMatrices
from torchmedic.worker.handlers import handles
from torchmedic.worker.state import State

# While a matrix is made: positions, their sorted copy, columns and values, also in float64.
_BYTES_AN_ENTRY = 40


def _require_room(what: str, size: int, room: int) -> None:
    if size > room:
        raise TorchmedicError(
            f"{what} needs {format_size(size)}, and a worker may use {format_size(room)}",
            "give smaller sizes or a lower density, or raise --kill-memory",
        )


def _distinct(rng: np.random.Generator, total: int, wanted: int) -> Any:
    """Sorted distinct numbers below `total`, in memory that follows `wanted`."""
    if 2 * wanted > total:
        kept = np.ones(total, bool)
        kept[_distinct(rng, total, total - wanted)] = False
        return np.flatnonzero(kept)
    found = np.empty(0, np.int64)
    while len(found) < wanted:
        draws = math.ceil(-1.01 * total * math.log1p((len(found) - wanted) / total)) + 8
        found = np.sort(np.concatenate([found, rng.integers(total, size=draws)]))
        found = found[np.diff(found, prepend=-1) > 0]
    return np.delete(found, rng.choice(len(found), len(found) - wanted, replace=False))


def _powerlaw(rows: int, columns: int, entries: int) -> Any:
    """Each row gets its first column; then rows fill up to 2, 4, 8... while entries are left."""
    first = np.arange(rows) < entries
    room = np.minimum(2 ** np.minimum(np.arange(1, rows + 1), 40), columns) - 1
    spent = np.minimum(np.cumsum(room), max(0, entries - rows))
    counts = first + np.diff(spent, prepend=0)
    if counts.sum() < entries:
        raise TorchmedicError(
            f"--distribution powerlaw holds at most {counts.sum()} entries in {rows}x{columns}, "
            f"not {entries}",
            "lower --density",
        )
    return counts


def generate(rng: np.random.Generator, p: dict[str, Any], room: int) -> Any:
    rows, columns, pattern = p["lhs_row_dim"], p["lhs_col_dim"], p["pattern"]
    whole = pattern == "whole rows"
    entries = (
        round(rows * p["density"]) * columns if whole else round(rows * columns * p["density"])
    )
    _require_room(f"a left side of {entries} entries", _BYTES_AN_ENTRY * (entries + rows), room)
    if pattern == "uniform":
        row, indices = np.divmod(_distinct(rng, rows * columns, entries), columns)
        counts = np.bincount(row, minlength=rows)
    else:
        if whole:
            counts = np.zeros(rows, np.int64)
            counts[_distinct(rng, rows, entries // columns)] = columns
        else:
            counts = _powerlaw(rows, columns, entries)
        indices = np.arange(entries) - np.repeat(np.cumsum(counts) - counts, counts)
    starts = np.concatenate([[0], np.cumsum(counts)])
    return scipy.sparse.csr_array((_values(rng, entries), indices, starts), shape=(rows, columns))


def _values(rng: np.random.Generator, *shape: int) -> Any:
    """From 0.5 to 1.5, so that none is a zero that a format might drop."""
    values = rng.random(shape, dtype=np.float32)
    values += 0.5
    return values


def read_matrix(path: str, room: int) -> Any:
    import scipy.io  # Here, or Massif would count it in the heap of every product.

    try:
        with Path(path).open("rb") as file:
            start = file.read(4)
        # Neither reader runs pickled code.
        loaded = scipy.sparse.load_npz(path) if start[:2] == b"PK" else scipy.io.mmread(path)
        _require_room(f"--matrix '{path}'", _BYTES_AN_ENTRY * loaded.shape[0], room)
        matrix = scipy.sparse.csr_array(loaded)
        matrix.check_format()
    except TorchmedicError:
        raise
    except Exception as error:
        raise TorchmedicError(
            f"--matrix '{path}' cannot be read: {error}",
            "give a Matrix Market file, or one from scipy.sparse.save_npz",
        ) from None
    if np.iscomplexobj(matrix) or min(matrix.shape) < 1:
        raise TorchmedicError(f"--matrix '{path}' is complex or empty", "give a real matrix")
    with np.errstate(over="ignore"):
        matrix = matrix.astype(np.float32)
    matrix.sum_duplicates()
    if not np.isfinite(matrix.data).all():
        raise TorchmedicError(f"--matrix '{path}' has values that are not finite in float32")
    return matrix


@handles(PrepareMatrices)
def prepare(
    state: State, params: dict[str, Any], seed: int, folder: str, room: int
) -> dict[str, float]:
    p, rng = params, np.random.default_rng(seed)
    lhs = read_matrix(p["matrix"], room) if p["matrix"] else generate(rng, p, room)
    rows, columns = map(int, lhs.shape)
    found: dict[str, float] = {"lhs_row_dim": rows, "lhs_col_dim": columns, "entries": int(lhs.nnz)}
    found["density"] = lhs.nnz / rows / columns if p["matrix"] else p["density"]
    found["filled_rows"] = int(np.count_nonzero(np.diff(lhs.indptr)))
    # SciPy keeps the index type that it is given, and would itself choose the smallest.
    index = np.int32 if max(rows, columns, lhs.nnz) < 2**31 else np.int64
    arrays = {"columns": lhs.indices.astype(index), "starts": lhs.indptr.astype(index)}
    arrays["values"] = lhs.data
    if not p["only_storage"]:
        lhs = lhs.T if p["transpose_lhs"] else lhs
        inner, width = lhs.shape[1], p["rhs_col_dim"]
        _require_room("the right side with the product", 16 * (rows + columns) * width, room)
        density = found["density"] if p["rhs_density"] is None else p["rhs_density"]
        kept = inner if p["rhs_stype"] == "default" else round(inner * density)
        arrays |= {"rhs_rows": _distinct(rng, inner, kept), "rhs_block": _values(rng, kept, width)}
        exact = (lhs if kept == inner else lhs[:, arrays["rhs_rows"]]).astype(np.float64)
        arrays["product"] = (exact @ arrays["rhs_block"]).astype(np.float32)
        gap = np.abs(exact.astype(np.float32) @ arrays["rhs_block"] - arrays["product"]).max()
        # A long sum in another order may cost a small multiple of the plain error.
        plain_error = float(gap / (np.abs(arrays["product"]).max() or 1))
        found["allowed_error"] = max(1e-4, 16 * plain_error)
    for name, array in arrays.items():
        np.save(Path(folder) / name, array)
    return found
