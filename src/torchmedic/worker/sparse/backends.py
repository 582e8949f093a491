"""Sparse storage and products in torch, SciPy and MXNet. Each imports its library when made.

A storage type is csr, coo, row_sparse or default, which is dense.
"""

import sys
import tempfile
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse

from torchmedic.core.errors import Unavailable
from torchmedic.worker.profile.native_output import output_to


class Rows(NamedTuple):
    """The rows that hold anything, as a dense block."""

    indices: Any
    block: Any
    shape: tuple[int, int]


class Backend:
    version: str

    def store(self, source: Any, stype: str) -> Any:
        """From a SciPy CSR or COO array, `Rows` or a NumPy array, as `stype` has it."""
        return source

    def storage_bytes(self, matrix: Any) -> int:
        raise NotImplementedError

    def multiply(self, lhs: Any, rhs: Any, transpose: bool) -> Any:
        raise NotImplementedError

    def to_numpy(self, product: Any) -> Any:
        return np.asarray(product)

    def fallback(self, lhs: Any, rhs: Any, first_call: Callable[[], object]) -> str | None:
        """What the product makes dense on each call."""
        first_call()
        return None


class Scipy(Backend):
    version = scipy.__version__

    def storage_bytes(self, matrix: Any) -> int:
        if isinstance(matrix, Rows):
            return int(matrix.indices.nbytes + matrix.block.nbytes)
        if isinstance(matrix, np.ndarray):
            return matrix.nbytes
        names = ("indices", "indptr") if matrix.format == "csr" else ("row", "col")
        return sum(getattr(matrix, name).nbytes for name in ("data", *names))

    def multiply(self, lhs: Any, rhs: Any, transpose: bool) -> Any:
        if isinstance(lhs, Rows) and transpose:
            if not isinstance(rhs, Rows):
                return lhs.block.T @ rhs[lhs.indices]
            _, ours, theirs = np.intersect1d(lhs.indices, rhs.indices, return_indices=True)
            return lhs.block[ours].T @ rhs.block[theirs]
        if isinstance(lhs, Rows):
            product = np.zeros((lhs.shape[0], rhs.shape[1]), np.float32)
            product[lhs.indices] = self.multiply(lhs.block, rhs, False)
            return product
        lhs = lhs.T if transpose else lhs
        if isinstance(rhs, Rows):
            lhs = lhs.tocsr() if getattr(lhs, "format", "") == "coo" else lhs
            return lhs[:, rhs.indices] @ rhs.block
        return lhs @ rhs


class Torch(Backend):
    """torch has no product for hybrid COO: its block is multiplied, on the right as dense."""

    def __init__(self) -> None:
        import torch

        warnings.filterwarnings("ignore", "Sparse")
        self.torch, self.version = torch, str(torch.__version__)

    def store(self, source: Any, stype: str) -> Any:
        torch = self.torch
        if stype == "default":
            return torch.from_numpy(source)
        values = torch.from_numpy(source.block if stype == "row_sparse" else source.data)
        if stype == "csr":
            indices = (torch.from_numpy(part).long() for part in (source.indptr, source.indices))
            return torch.sparse_csr_tensor(next(indices), next(indices), values, source.shape)
        parts = [source.indices] if stype == "row_sparse" else [source.row, source.col]
        index = torch.from_numpy(np.stack(parts, dtype=np.int64))
        return torch.sparse_coo_tensor(index, values, source.shape, is_coalesced=True)

    def storage_bytes(self, matrix: Any) -> int:
        # A sparse tensor's own nbytes is that of its dense form.
        parts = [matrix]
        if matrix.is_sparse:
            parts = [matrix.indices(), matrix.values()]
        elif matrix.is_sparse_csr:
            parts = [matrix.crow_indices(), matrix.col_indices(), matrix.values()]
        return sum(part.untyped_storage().nbytes() for part in parts)

    def multiply(self, lhs: Any, rhs: Any, transpose: bool) -> Any:
        rhs = rhs.to_dense() if rhs.is_sparse else rhs
        if not (lhs.is_sparse and lhs.dense_dim()):
            return (lhs.t() if transpose else lhs) @ rhs
        rows, block = lhs.indices()[0], lhs.values()
        if transpose:
            return block.t() @ rhs[rows]
        return self.torch.zeros(lhs.shape[0], rhs.shape[1]).index_put_((rows,), block @ rhs)

    def fallback(self, lhs: Any, rhs: Any, first_call: Callable[[], object]) -> str | None:
        first_call()
        return "the right side" if rhs.is_sparse else None


class Mxnet(Backend):
    """Its operators return before they finish, so each is waited for."""

    def __init__(self) -> None:
        try:
            import mxnet
        except Exception as error:
            raise Unavailable(
                f"{sys.executable} cannot import mxnet ({error}); make mxnet builds one that can"
            ) from None
        self.nd, self.version = mxnet.nd, mxnet.__version__
        self.nd.ones(1).wait_to_read()  # The engine starts its threads on first use.

    def store(self, source: Any, stype: str) -> Any:
        if stype == "coo":
            raise Unavailable("MXNet has no COO storage")
        if stype == "csr":
            parts = source.data, source.indices, source.indptr
            matrix = self.nd.sparse.csr_matrix(parts, shape=source.shape)
        elif stype == "row_sparse":
            parts = source.block, source.indices  # type: ignore[assignment]
            matrix = self.nd.sparse.row_sparse_array(parts, shape=source.shape)
        else:
            matrix = self.nd.array(source)
        matrix.wait_to_read()
        return matrix

    def storage_bytes(self, matrix: Any) -> int:
        names = {"csr": ("data", "indices", "indptr"), "row_sparse": ("data", "indices")}
        parts = [getattr(matrix, name) for name in names.get(matrix.stype, ())] or [matrix]
        return sum(int(part.size) * np.dtype(part.dtype).itemsize for part in parts)

    def multiply(self, lhs: Any, rhs: Any, transpose: bool) -> Any:
        product = self.nd.dot(lhs, rhs, transpose_a=transpose)
        product.wait_to_read()
        return product

    def to_numpy(self, product: Any) -> Any:
        return product.asnumpy()

    def fallback(self, lhs: Any, rhs: Any, first_call: Callable[[], object]) -> str | None:
        with tempfile.TemporaryFile() as log:
            with output_to(log, 2):
                first_call()
            log.seek(0)
            if b"Storage type fallback" not in log.read():
                return None
        sides = [side for side, m in [("left", lhs), ("right", rhs)] if m.stype != "default"]
        return "both sides" if sides[1:] else f"the {sides[0]} side"


BACKENDS: dict[str, type[Backend]] = {"torch": Torch, "scipy": Scipy, "mxnet": Mxnet}
