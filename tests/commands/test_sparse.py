import shutil
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import scipy.sparse
from inline import bench, benched

import torchmedic
from torchmedic.cli.measuring import has_mismatch
from torchmedic.core.errors import TorchmedicError
from torchmedic.report.assemble import view_of
from torchmedic.report.views.bench.sparse import break_even
from torchmedic.worker.sparse import backends, matrices

MXNET = Path(__file__).parents[2] / ".venv-mxnet"
SMALL = {"lhs_row_dim": 20, "lhs_col_dim": 50, "rhs_col_dim": 3, "density": 0.2}


def by_name(run):
    return {"{backend} {lhs} {rhs}".format(**result.knobs): result for result in benched(run)}


def generate(rows, columns, density, pattern="uniform"):
    params = {"lhs_row_dim": rows, "lhs_col_dim": columns, "density": density, "pattern": pattern}
    return matrices.generate(np.random.default_rng(0), params, 2**30)


@pytest.mark.parametrize("density", [0, 0.001, 0.29, 0.5, 0.9, 1])
def test_a_uniform_matrix_has_exactly_its_share_of_entries(density):
    assert np.count_nonzero(generate(40, 100, density).toarray()) == round(4000 * density)


def test_a_powerlaw_matrix_doubles_its_rows_until_the_entries_are_spent():
    matrix = generate(6, 20, 0.175, "powerlaw")
    assert np.diff(matrix.indptr).tolist() == [2, 4, 8, 5, 1, 1]
    assert matrix.toarray()[:, 0].all()
    with pytest.raises(TorchmedicError, match="at most 70 entries"):
        generate(6, 20, 1, "powerlaw")


def test_storage_is_counted_to_the_byte_and_a_dense_form_that_cannot_fit_is_skipped():
    options = {"backend": "torch,scipy", "lhs_stype": "csr,coo", "kill_memory": "1GiB"}
    results = by_name(bench("sparse", quick=False, only_storage=True, heap=True, **options))
    assert results["scipy csr default"].value("storage_bytes") == 6_569_988
    assert results["torch csr default"].value("storage_bytes") == 9_863_176
    assert results["torch coo default"].value("storage_bytes") == 16_384_000
    assert 1 <= results["scipy csr default"].value("build_heap_peak") / 6_569_988 < 1.5
    assert "latency_mean" not in results["torch csr default"].metrics
    assert results["torch default default"].status == "skipped"
    assert results["torch default default"].details["dense_bytes"] == 327_680_000


def test_memory_follows_the_entries():
    sizes = {"lhs_row_dim": 10**6, "lhs_col_dim": 10**6, "rhs_col_dim": 1, "density": 1e-6}
    dense, csr = benched(bench("sparse", heap=True, **sizes))
    assert "3725 GiB" in dense.reason
    assert (csr.params["entries"], csr.value("storage_bytes")) == (10**6, 20_000_008)
    assert 4e6 <= csr.value("heap_peak") < 40e6
    with pytest.raises(TorchmedicError, match="1000000000000 entries needs"):
        bench("sparse", **sizes | {"density": 1})


@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("rhs", ["default", "row_sparse"])
def test_every_pair_of_storage_types_gives_the_same_product(rhs, transpose):
    options = {"lhs_stype": "csr,coo,default,row_sparse", "backend": "torch,scipy"}
    run = bench("sparse", rhs_stype=rhs, transpose_lhs=transpose, **SMALL, **options)
    assert all(result.value("error") < 1e-6 for result in benched(run))
    results = by_name(run)
    assert results[f"scipy row_sparse {rhs}"].value("storage_bytes") == 4 * (8 + 50 * 4)
    made_dense = results[f"torch csr {rhs}"].details["fallback"]
    assert made_dense == ("the right side" if rhs == "row_sparse" else None)


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_a_wrong_product_is_a_mismatch(factor, monkeypatch):
    monkeypatch.setattr(backends.Scipy, "to_numpy", lambda self, product: product * factor)
    run = bench("sparse", backend="torch,scipy", **SMALL)
    assert ["mismatch" in result.details for result in benched(run)] == [False, False, True, True]
    assert has_mismatch(run)


def test_several_densities_give_the_break_even():
    run = bench("sparse", only_storage=True, **SMALL | {"density": "0.1,50%"})
    # 12 bytes an entry and 8 a row, against 4 an element.
    assert view_of(run).conclusion.endswith("about 0.32 in bytes.")
    assert break_even([(0.1, 0.5), (0.3, 1.5)]) == "about 0.2"
    assert break_even([(0.1, 2), (0.3, 3)]) == "below 0.1"
    assert break_even([(0.1, 0.2), (0.3, 0.9)]) == "above 0.3"


@pytest.mark.parametrize("name", ["m.mtx", "m.npz"])
def test_a_matrix_file_is_the_left_side(name):
    matrix = scipy.sparse.coo_array(np.array([[2, 0, -1], [0, 0, 0], [-1, 0, 0]]))
    (scipy.io.mmwrite if name == "m.mtx" else scipy.sparse.save_npz)(name, matrix)
    assert (matrices.read_matrix(name, 2**20).toarray() == matrix.toarray()).all()
    csr = benched(bench("sparse", matrix=name, backend="scipy"))[1]
    assert (csr.params["entries"], csr.value("storage_bytes")) == (3, 3 * 8 + 4 * 4)
    assert csr.value("error") < 1e-6


@pytest.mark.parametrize(
    "text", ["", "1,2\n3,4\n", "%%MatrixMarket matrix coordinate real general\n2 2 1\n3 1 1.0\n"]
)
def test_a_file_that_is_no_matrix_gets_a_clear_error(text):
    Path("m.mtx").write_text(text)
    with pytest.raises(TorchmedicError, match=r"m\.mtx' cannot be read"):
        bench("sparse", matrix="m.mtx")


@pytest.mark.skipif(not MXNET.is_dir(), reason="make mxnet builds its environment")
def test_mxnet_agrees_and_its_fall_back_to_dense_is_seen():
    options = {"backend": "mxnet", "mxnet_python": MXNET, "lhs_stype": "csr,default"}
    run = torchmedic.bench("sparse", quick=True, rhs_stype="row_sparse", **SMALL, **options)
    results = by_name(run)
    assert all(result.value("error") < 1e-6 for result in results.values())
    assert results["mxnet csr row_sparse"].value("storage_bytes") == 200 * 12 + 21 * 8
    assert results["mxnet csr row_sparse"].details["fallback"] is None
    assert results["mxnet default row_sparse"].details["fallback"] == "the right side"


@pytest.mark.skipif(not shutil.which("valgrind"), reason="it needs valgrind")
def test_massif_sees_the_dense_matrix():
    sizes = {"lhs_row_dim": 4000, "lhs_col_dim": 5000, "lhs_stype": "default"}
    run = torchmedic.bench("sparse", massif=True, only_storage=True, backend="scipy", **sizes)
    [dense] = benched(run)
    assert dense.value("storage_bytes") == 80_000_000
    assert 80e6 < dense.value("massif_peak") < 160e6
