import json
import os
import pickle
import tracemalloc
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from torchmedic import TorchmedicError
from torchmedic.checkpoints import stored
from torchmedic.commands.scan import scan
from torchmedic.report.assemble import view_of

NAN, INF = float("nan"), float("inf")
SMALL_FLOATS = ["float16", "bfloat16", "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz"]
SMALL_FLOATS += ["float8_e4m3fnuz", "float8_e8m0fnu"]


def counts(path, **options):
    return {
        result.workload: tuple(result.value(kind) for kind in ("subnormal", "nan", "infinite"))
        for result in scan(Path(path), **options).results
    }


def weights():
    return {
        "a": torch.tensor([[1e-42, -1e-40, 1.0], [NAN, -INF, -0.0]]),
        "clean": torch.tensor([torch.finfo(torch.float32).tiny, torch.finfo(torch.float32).max]),
        "steps": torch.tensor([1, 2, 3]),
        "wide": torch.tensor([1e-42, 5e-324, INF], dtype=torch.float64),
    }


def load_npz(path):
    with np.load(path) as arrays:
        return {name: torch.from_numpy(array) for name, array in arrays.items()}


def save_deflated(tensors, path):
    torch.save(tensors, "plain.pt")
    with (
        zipfile.ZipFile("plain.pt") as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))


def save_old(tensors, path):
    torch.save(tensors, path, _use_new_zipfile_serialization=False)


FORMATS = {
    "w.safetensors": (lambda tensors, path: save_file(tensors, path, {"k": "v"}), load_file),
    "w.pt": (torch.save, lambda path: torch.load(path, mmap=True)),
    "old.pth": (save_old, torch.load),
    "deflated.ckpt": (save_deflated, torch.load),
    "w.npz": (lambda tensors, path: np.savez(path, **tensors), load_npz),
    "deflated.npz": (lambda tensors, path: np.savez_compressed(path, **tensors), load_npz),
}


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_counted_and_its_copy_differs_only_in_the_subnormals(name):
    save, load = FORMATS[name]
    save(weights(), name)
    original, copy = Path(name).read_bytes(), Path(f"flushed-{name}")
    assert counts(name, flush=copy) == {"a": (2, 1, 1), "clean": (0, 0, 0), "wide": (1, 0, 1)}
    assert Path(name).read_bytes() == original
    expected = weights()
    expected["a"][0, :2] = expected["wide"][1] = 0
    assert {k: (t.shape, t.numpy().tobytes()) for k, t in load(copy).items()} == {
        k: (t.shape, t.numpy().tobytes()) for k, t in expected.items()
    }
    if zipfile.is_zipfile(copy):
        with zipfile.ZipFile(copy) as archive:
            assert archive.testzip() is None
    if "deflated" not in name:
        changed = sum(a != b for a, b in zip(original, copy.read_bytes(), strict=True))
        assert changed <= 16 + 16 * zipfile.is_zipfile(
            copy
        )  # Three values, and two checksums twice.


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
@pytest.mark.parametrize("dtype", SMALL_FLOATS)
def test_every_bit_pattern_of_a_small_float_is_classed_as_torch_reads_it(dtype, name):
    dtype, (save, load) = getattr(torch, dtype), FORMATS[name]
    integer = {1: torch.uint8, 2: torch.int16}[dtype.itemsize]
    every = torch.arange(256**dtype.itemsize).to(integer).view(dtype)
    try:
        save({"w": every}, name)
    except (KeyError, ValueError):
        pytest.skip("this safetensors cannot write the dtype")
    exact = every.double()
    small = (exact != 0) & (exact.abs() < torch.finfo(dtype).smallest_normal)
    expected = tuple(int(mask.sum()) for mask in (small, exact.isnan(), exact.isinf()))
    assert counts(name, flush=Path("copy")) == {"w": expected}
    assert torch.equal(load("copy")["w"].view(integer), every.view(integer) * ~small)


@pytest.mark.parametrize("name", ["w.pt", "w.safetensors"])
def test_both_halves_of_a_float4_byte_count(name):
    save, load = FORMATS[name]
    packed = torch.tensor([0x19, 0x21, 0x97, 0x80], dtype=torch.uint8)
    save({"w": packed.view(torch.float4_e2m1fn_x2)}, name)
    assert counts(name, flush=Path("copy")) == {"w": (4, 0, 0)}
    assert load("copy")["w"].view(torch.uint8).tolist() == [0x00, 0x20, 0x07, 0x80]


@pytest.mark.parametrize("save", [torch.save, save_old])
def test_a_training_checkpoint_is_read_at_every_depth(save):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    model[0].weight.data[0] = 1e-42
    odd = torch.tensor([[0, 1e-42], [NAN, 0]])
    checkpoint = {
        "state_dict": model.state_dict(),
        "optimizer": [{"state": {0: {"exp_avg": torch.nn.Parameter(odd)}}}],
        "other": (7, "text", b"bytes", {1}, None, torch.Size([2]), torch.float16, 1j),
        "device": torch.device("cpu"),
        "coo": odd.to_sparse(),
        "complex": torch.tensor([complex(1e-42, 1e-42), complex(1, INF)]),
        "scalar": torch.tensor(INF),
        "empty": torch.empty(0, 3),
    }
    checkpoint["itself"] = checkpoint
    save(checkpoint, "last.ckpt")
    assert {name: found for name, found in counts("last.ckpt").items() if any(found)} == {
        "state_dict.0.weight": (2, 0, 0),
        "optimizer.0.state.0.exp_avg": (1, 1, 0),
        "coo": (1, 1, 0),
        "complex": (2, 0, 1),
        "scalar": (0, 0, 1),
    }


def test_views_of_one_storage_count_only_their_own_values_across_pieces(monkeypatch):
    monkeypatch.setattr(stored, "PIECE_BYTES", 64)
    small = torch.rand(9, 7, 5, generator=torch.Generator().manual_seed(0)) < 0.3
    base = torch.where(small, 1e-42, 1.0)
    views = {
        "permuted": lambda t: t[:4].permute(2, 0, 1),
        "sliced": lambda t: t[4:8, ::2, 3:],
        "expanded": lambda t: t[0, 0].expand(6, 5),
        "unfolded": lambda t: t[1].flatten().unfold(0, 20, 2),
    }
    torch.save({name: view(base) for name, view in views.items()}, "w.pt")
    expected = {name: (int(view(small).sum()), 0, 0) for name, view in views.items()}
    assert counts("w.pt", flush=Path("copy.pt")) == expected
    copy = torch.load("copy.pt")
    assert all(torch.equal(copy[name], view((~small).float())) for name, view in views.items())
    assert copy["sliced"].untyped_storage() is copy["permuted"].untyped_storage()


def test_numpy_orders_and_widths_are_read_and_records_are_reported_as_unread():
    values = np.array([[1e-42, 1], [NAN, 2]])
    long = np.array([np.finfo(np.longdouble).smallest_normal / 4, 1, INF], np.longdouble)
    record = np.zeros(2, [("x", "f4")])
    np.savez("w.npz", big=values.astype(">f4"), f=values.astype("f4").T, long=long, record=record)
    assert counts("w.npz") == {
        "big": (1, 1, 0),
        "f": (1, 1, 0),
        "long": (1, 0, 1),
        "record": (None, None, None),
    }


def sharded(folder=Path("model")):
    folder.mkdir()
    save_file({"a": weights()["a"]}, folder / "model-1.safetensors")
    save_file({"wide": weights()["wide"]}, folder / "model-2.safetensors")
    index = {"weight_map": {"a": "model-1.safetensors", "wide": "model-2.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text("{}")
    (folder / "training_args.bin").write_bytes(pickle.dumps(Path()))
    return folder


@pytest.mark.parametrize("entry", ["", "model.safetensors.index.json"])
def test_a_sharded_checkpoint_is_read_by_its_index_or_folder_and_copied_to_a_folder(entry):
    assert counts(sharded() / entry, flush=Path("out")) == {"a": (2, 1, 1), "wide": (1, 0, 1)}
    assert counts("out") == {"a": (0, 1, 1), "wide": (0, 0, 1)}
    assert Path("out/config.json").exists() == (entry == "")


def test_a_missing_shard_is_named():
    (sharded() / "model-2.safetensors").unlink()
    with pytest.raises(TorchmedicError, match=r"model-2\.safetensors' does not exist"):
        scan(Path("model"))


class MakesAFolder:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("name", ["w.pt", "old.pth", "w.npz"])
def test_a_file_that_needs_pickled_code_is_refused_and_none_of_it_runs(name):
    FORMATS[name][0]({"w": torch.ones(2), "hook": MakesAFolder()}, name)
    with pytest.raises(TorchmedicError, match=r"needs pickled code \(.*(mkdir|'hook')\)"):
        scan(Path(name), flush=Path("copy"))
    assert os.listdir() == [name]  # noqa: PTH208


@pytest.mark.parametrize("name", FORMATS)
def test_a_file_cut_short_anywhere_is_refused(name):
    FORMATS[name][0](weights(), name)
    whole = Path(name).read_bytes()
    for length in [*range(0, len(whole), 37), len(whole) - 1]:
        Path(name).write_bytes(whole[:length])
        with pytest.raises(TorchmedicError, match=name):
            scan(Path(name))


@pytest.mark.parametrize("name", FORMATS)
def test_a_wrong_byte_anywhere_gives_counts_or_a_message(name):
    FORMATS[name][0](weights(), name)
    whole, refused = Path(name).read_bytes(), 0
    for place in [*range(0, len(whole), 41), *range(len(whole) - 8, len(whole))]:
        Path(name).write_bytes(whole[:place] + b"r" + whole[place + 1 :])
        try:
            scan(Path(name))
        except TorchmedicError as error:
            refused += name in error.message
    assert refused


def test_a_copy_does_not_give_damaged_data_a_good_checksum():
    torch.save({"w": torch.tensor([1e-42, 1234.5])}, "w.pt")
    old, new = np.float32(1234.5).tobytes(), np.float32(7).tobytes()
    Path("w.pt").write_bytes(Path("w.pt").read_bytes().replace(old, new))
    with pytest.raises(TorchmedicError, match="'w' fails its checksum"):
        scan(Path("w.pt"), flush=Path("copy.pt"))
    assert [path.name for path in Path().iterdir()] == ["w.pt"]


@pytest.mark.parametrize(
    ("option", "name"),
    [("flush", "w.pt"), ("flush", "link"), ("flush", "other"), ("json", "w.pt"), ("html", "link")],
)
def test_no_output_replaces_the_input_or_another_checkpoint(option, name):
    torch.save(weights(), "w.pt")
    Path("link").symlink_to("w.pt")
    Path("other").write_text("precious")
    before = Path(name).read_bytes()
    with pytest.raises(TorchmedicError, match=f"--{option} '{name}'"):
        scan(Path("w.pt"), **{option: Path(name)})
    assert Path(name).read_bytes() == before


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt", "old.pth", "deflated.npz"])
def test_memory_stays_far_below_one_large_tensor(name, monkeypatch):
    monkeypatch.setattr(stored, "PIECE_BYTES", 2**18)
    FORMATS[name][0]({"w": torch.full((2**23,), 1e-42)}, name)
    counts(name)  # Imports are not the scan's memory.
    tracemalloc.start()
    try:
        assert counts(name, flush=Path("copy")) == {"w": (2**23, 0, 0)}
        assert tracemalloc.get_traced_memory()[1] < 2**25 / 4
    finally:
        tracemalloc.stop()


def test_float16_subnormals_come_with_a_warning_and_no_advice_to_flush():
    save_file({"w": torch.tensor([3e-5], dtype=torch.float16)}, "w.safetensors")
    (line,) = view_of(scan(Path("w.safetensors"))).blocks[-1].lines
    assert "float16" in line and "leave them" in line


def test_the_command_exits_with_1_for_a_find_0_for_none_and_2_for_a_refusal(cli):
    torch.save(weights(), "bad.pt")
    torch.save({"w": torch.ones(2)}, "good.pt")
    torch.save(torch.nn.Linear(1, 1), "whole.pt")
    bad = cli("scan", "bad.pt", "--json", "run.json", "--html", "run.html")
    conclusion = "3 subnormal, 1 NaN and 2 infinite values, in 2 of 3 float tensors."
    assert bad.returncode == 1 and conclusion in bad.stdout
    assert conclusion in Path("run.html").read_text()
    assert json.loads(Path("run.json").read_text())["summary"]["subnormal"] == 3
    assert cli("scan", "good.pt").returncode == 0
    whole = cli("scan", "whole.pt")
    assert whole.returncode == 2 and "torch.nn.modules.linear.Linear" in whole.stderr


def test_a_folder_without_an_index_must_have_every_numbered_shard():
    Path("model").mkdir()
    for number in (1, 3):
        save_file({f"w{number}": torch.ones(1)}, f"model/model-0000{number}-of-00003.safetensors")
    with pytest.raises(TorchmedicError, match="has 2 of the 3 shards"):
        scan(Path("model"))


def test_a_numpy_array_in_a_pickle_is_counted_and_never_left_unflushed_in_silence():
    saved = {"w": np.array([1e-42, NAN], "f4"), "best_loss": np.float64(INF)}
    torch.save(saved, "w.pt")
    assert counts("w.pt") == {"w": (1, 1, 0)}
    with pytest.raises(TorchmedicError, match="cannot zero the subnormal values of 'w'"):
        scan(Path("w.pt"), flush=Path("copy.pt"))
    assert not Path("copy.pt").exists()
