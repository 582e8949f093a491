"""One sparse product: its memory, its error and its time."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse

from torchmedic.records.protocol.measure import Samples
from torchmedic.records.protocol.sparse import (
    InspectProduct,
    LoadProduct,
    ProductInfo,
    TimeProducts,
    WarmUpProduct,
)
from torchmedic.records.run import Knobs
from torchmedic.worker.handlers import handles
from torchmedic.worker.measure.heap import heap_peak
from torchmedic.worker.measure.idle import settle
from torchmedic.worker.sparse.backends import BACKENDS, Rows
from torchmedic.worker.state import State

_ROWS_AT_ONCE = 4096


class Product:
    """One variant's two sides, from the arrays that `matrices.prepare` saved."""

    def __init__(self, params: dict[str, Any], knobs: Knobs) -> None:
        self.params, self.knobs = params, knobs
        self.backend = BACKENDS[str(knobs["backend"])]()
        self.lhs: Any = None
        self.rhs: Any = None

    def _array(self, name: str, **options: Any) -> Any:
        return np.load(Path(self.params["folder"]) / f"{name}.npy", **options)

    def _source(self, stype: str) -> Any:
        shape = self.params["lhs_row_dim"], self.params["lhs_col_dim"]
        parts = tuple(self._array(name) for name in ("values", "columns", "starts"))
        matrix = scipy.sparse.csr_array(parts, shape=shape)
        if stype == "row_sparse":
            rows = np.flatnonzero(np.diff(matrix.indptr))
            return Rows(rows, matrix[rows].toarray(), shape)
        return matrix.toarray() if stype == "default" else matrix.asformat(stype)

    def build_left(self) -> None:
        stype = str(self.knobs["lhs"])
        self.lhs = self.backend.store(self._source(stype), stype)

    def build_right(self) -> None:
        rows, block = self._array("rhs_rows"), self._array("rhs_block")
        inner = self.params["lhs_row_dim" if self.params["transpose_lhs"] else "lhs_col_dim"]
        source = Rows(rows, block, (inner, block.shape[1]))
        if self.knobs["rhs"] == "default" and len(rows) < inner:
            block = np.zeros(source.shape, np.float32)
            block[rows] = source.block
        stype = str(self.knobs["rhs"])
        self.rhs = self.backend.store(block if stype == "default" else source, stype)

    def multiply(self) -> Any:
        return self.backend.multiply(self.lhs, self.rhs, bool(self.params["transpose_lhs"]))

    def error(self, product: Any) -> float:
        """The worst element, relative to the reference's largest."""
        got, expected = self.backend.to_numpy(product), self._array("product", mmap_mode="r")
        if got.shape != expected.shape:
            return float("inf")
        parts = [slice(n, n + _ROWS_AT_ONCE) for n in range(0, len(got), _ROWS_AT_ONCE)]
        gap = float(np.max([np.abs(got[part] - expected[part]).max() for part in parts]))
        return gap / (float(max(expected.max(), -expected.min())) or 1.0)


@handles(InspectProduct)
def inspect(state: State, params: dict[str, Any], knobs: Knobs) -> ProductInfo:
    product = Product(params, knobs)
    backend = product.backend
    sizes = {"build_heap_peak": heap_peak(product.build_left)[1]}
    sizes["storage_bytes"] = backend.storage_bytes(product.lhs)
    # Built again, now that the library has done what it does on first use.
    product.lhs, start = None, time.perf_counter()
    product.build_left()
    found = ProductInfo(sizes, time.perf_counter() - start, {"version": backend.version})
    if not params["only_storage"]:
        product.build_right()
        found.details["fallback"] = backend.fallback(product.lhs, product.rhs, product.multiply)
        output, sizes["heap_peak"] = heap_peak(product.multiply)
        found.error = product.error(output)
    return found


@handles(LoadProduct)
def load(state: State, params: dict[str, Any], knobs: Knobs) -> None:
    product = Product(params, knobs)
    product.build_left()
    if not product.params["only_storage"]:
        product.build_right()
    state.step = product.multiply


def _time(state: State) -> float:
    start = time.perf_counter()
    state.step()
    return time.perf_counter() - start


@handles(WarmUpProduct)
def warm_up(state: State) -> float:
    seconds = _time(state)
    settle()
    return seconds


@handles(TimeProducts)
def block(state: State, count: int) -> Samples:
    times = [_time(state) for _ in range(count + 1)]
    settle()
    return {"latency": times[1:]}
