"""The one reader, through each of its three users: scan, --weights and --data."""

import argparse
import collections
import dataclasses
import datetime
import enum
import functools
import json
import random
import subprocess
import zoneinfo
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from torchmedic import TorchmedicError
from torchmedic.commands.scan import scan
from torchmedic.engine.cluster import uploads
from torchmedic.engine.settings import parse_settings
from torchmedic.engine.workloads import user_workload
from torchmedic.worker.load.checkpoint import load_weights
from torchmedic.worker.load.data import load_data
from torchmedic.worker.load.tensorfiles import load_tensors

SUBNORMAL = 1e-42
# The pickle protocol, and whether the file is a zip archive.
STYLES = [(2, True), (2, False), (3, True), (4, True), (4, False), (5, True), (5, False)]


class AttributeDict(dict):
    """As Lightning keeps its hyper-parameters."""


class Stage(enum.Enum):
    FIT = "fit"


@dataclasses.dataclass
class Config:
    rate: float = 0.1

    class Nested:
        pass


def beside_the_weights():
    return {
        "args": argparse.Namespace(
            lr=np.float32(0.1), out=Path("runs"), device=torch.device("cpu")
        ),
        "scores": [np.float64("inf"), np.int64(3), np.bool_(True), np.str_("a"), np.arange(3)],
        "labels": [np.array(["cat"]), np.array([{}], object), np.zeros(1, [("n", "i4")])],
        "rng": [np.random.get_state(), np.random.default_rng(0), np.random.RandomState(0)],
        "more_rng": [random.getstate(), torch.get_rng_state()],
        "history": collections.defaultdict(list, loss=[1.0]),
        "containers": [collections.deque([1], 5), collections.Counter("ab"), frozenset([1])],
        "others": [range(3), slice(2), bytearray(b"\xff"), b"", 1j, {1}, torch.float16],
        "version": torch.__version__,
        "hyper_parameters": AttributeDict(
            stage=Stage.FIT,
            config=[Config(), Config.Nested()],
            activation=[nn.ReLU, nn.functional.gelu, nn.GELU()],
            optimizer=functools.partial(torch.optim.Adam, lr=0.1),
        ),
        "callbacks": {Config: {"best": None}},
        "saved": [datetime.datetime.now(zoneinfo.ZoneInfo("UTC")), datetime.timedelta(1)],
    }


def save(value, path, style=(2, True)):
    protocol, zipped = style
    torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    return Path(path)


def subnormals(path, **options):
    return {r.workload: r.value("subnormal") for r in scan(path, **options).results}


@pytest.mark.parametrize("style", STYLES)
def test_all_three_take_what_training_scripts_save_beside_the_weights(style):
    trained, model = nn.Linear(2, 2), nn.Linear(2, 2)
    trained.weight.data[0, 0] = SUBNORMAL
    path = save({"model": trained.state_dict(), **beside_the_weights()}, "last.ckpt", style)

    assert subnormals(path, flush=Path("copy")) == {"model.weight": 1, "model.bias": 0}
    assert subnormals(Path("copy")) == {"model.weight": 0, "model.bias": 0}
    changed = sum(a != b for a, b in zip(path.read_bytes(), Path("copy").read_bytes(), strict=True))
    assert changed <= 4 + 8  # One value, and one checksum in two places.

    load_weights(model, path)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)

    path = save({"input": torch.ones(1, 2), **beside_the_weights()}, "data.pt", style)
    (call,), _ = load_data(path, model, [])
    assert list(call.kwargs) == ["input"] and call.kwargs["input"].tolist() == [[1, 1]]


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("style", [(2, True), (5, False)])
def test_every_kind_of_tensor_is_loaded_as_it_was_saved(style):
    base = torch.rand(2, 3, 4, 5)
    matrix, waves = base[0, 0] * (base[0, 1] > 0.5), torch.view_as_complex(torch.rand(3, 2))
    saved = {
        "views": [base, base[1, :, ::2], base.permute(3, 0, 2, 1), base[0, 0, 0].expand(2, 5)],
        "channels_last": base.contiguous(memory_format=torch.channels_last),
        "small": [torch.tensor(2.5), torch.empty(0, 3), nn.Parameter(base[0])],
        "dtypes": [(9 * base).to(t) for t in (torch.bool, torch.int8, torch.bfloat16, torch.half)],
        "lazy": waves.conj(),
        "sparse": [matrix.to_sparse(), matrix.to_sparse_csr(), matrix.to_sparse_bsc((2, 1))],
        "quantized": [
            torch.quantize_per_tensor(matrix, 0.1, 3, torch.quint8),
            torch.quantize_per_channel(matrix, torch.rand(4), torch.zeros(4), 0, torch.qint8),
        ],
    }
    if style[1]:  # torch cannot keep these in its older format.
        saved["newer"] = [base.to(torch.float8_e4m3fn), (9 * base).to(torch.uint16)]
    saved["negated"] = torch.view_as_complex(torch.rand(3, 2)).conj().imag
    loaded = load_tensors(save(saved, "all.pt", style), "--data")
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0)
    assert [t.stride() for t in loaded["views"]] == [t.stride() for t in saved["views"]]
    assert loaded["views"][1].untyped_storage() is loaded["views"][0].untyped_storage()


@pytest.mark.parametrize("style", [(2, True), (4, True), (5, True)])
def test_numpy_values_are_loaded_as_they_were_saved(style):
    cube = np.arange(24, dtype="f4").reshape(2, 3, 4)
    saved = [cube, cube.T, cube.transpose(1, 0, 2), cube[:, ::2], cube.astype(">i8"), cube[:0]]
    saved += [np.float32(1.5), np.array(7), cube > 3]
    loaded = load_tensors(save(saved, "arrays.pt", style), "--data")
    for ours, theirs in zip(loaded, saved, strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


@pytest.mark.parametrize("dtype", ["<f2", ">f4", ">c8", ">i2", "?", "u8"])
def test_npy_and_npz_keep_their_values_in_any_order(dtype):
    array = np.asfortranarray(np.arange(24).reshape(2, 3, 4).astype(dtype))
    np.save("a.npy", array)
    np.savez_compressed("a.npz", a=array, names=np.array(["cat"]))
    assert load_tensors(Path("a.npy"), "--data").tolist() == array.tolist()
    assert load_tensors(Path("a.npz"), "--data")["a"].tolist() == array.tolist()


def test_a_module_gets_the_version_that_its_weights_were_saved_under():
    class Versioned(nn.Linear):
        _version = 7

        def _load_from_state_dict(self, state, prefix, metadata, *rest):
            self.loaded_version = metadata.get("version")
            super()._load_from_state_dict(state, prefix, metadata, *rest)

    model = nn.Sequential(Versioned(1, 1))
    load_weights(model, save(nn.ModuleDict({"module": model}).state_dict(), "w.pt"))
    assert model[0].loaded_version == 7


@pytest.mark.parametrize("entry", ["", "model.safetensors.index.json", "no index"])
def test_weights_come_from_shards_by_their_folder_or_index_also_on_a_cluster(entry):
    trained, model, folder = nn.Linear(2, 2), nn.Linear(2, 2), Path("model")
    folder.mkdir()
    files = {"weight": "m-00001-of-00002.safetensors", "bias": "m-00002-of-00002.safetensors"}
    for name, file in files.items():
        save_file({name: trained.state_dict()[name]}, folder / file)
    if entry != "no index":
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    path = folder / entry.replace("no index", "")
    workload = user_workload("demo", (), parse_settings(weights=path))
    uploads.unpack(uploads.pack([workload]), Path("host"))
    load_weights(model, uploads.mirrored(Path("host"), path.resolve()))
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), rtol=0, atol=0)


def test_two_checkpoints_in_a_folder_are_not_mixed():
    Path("runs").mkdir()
    for epoch in (1, 2):
        save(nn.Linear(2, 2).state_dict(), f"runs/epoch{epoch}.pt")
    with pytest.raises(TorchmedicError, match="not shards of one checkpoint"):
        load_weights(nn.Linear(2, 2), Path("runs"))


class StartsAProcess:
    def __reduce__(self):
        return subprocess.Popen, (["touch", "ran"],)


@pytest.mark.parametrize("style", STYLES)
def test_a_class_beside_the_weights_is_never_called(style, monkeypatch):
    path = save({"model": nn.Linear(1, 1).state_dict(), "job": StartsAProcess()}, "w.pt", style)
    started = []
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda *args: started.append(args))
    load_weights(nn.Linear(1, 1), path)
    assert not started


def test_tensors_within_an_object_are_counted_under_their_own_names():
    loss = nn.Sequential(nn.BCEWithLogitsLoss(pos_weight=torch.tensor([SUBNORMAL])))
    path = save({"w": torch.ones(1), "hparams": {"loss": loss}}, "w.pt")
    assert subnormals(path) == {"w": 0, "hparams.loss.0.pos_weight": 1}


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: {"epoch": 1, "model": model}])
def test_a_whole_pickled_model_is_refused_by_all_three_with_its_class(wrap):
    model = nn.Linear(1, 1)
    path = save(wrap(model), "whole.pt")
    for read in (scan, functools.partial(load_weights, model), lambda p: load_data(p, model, [])):
        with pytest.raises(TorchmedicError, match=r"pickled code \(torch.nn.modules.linear.Linear"):
            read(path)


def test_an_optimizers_state_is_not_mistaken_for_the_weights_of_a_pickled_model():
    path = save({"model": nn.Linear(1, 1), "optimizer": {0: {"step": torch.ones(1)}}}, "w.pt")
    with pytest.raises(TorchmedicError, match="a whole model: it needs pickled code"):
        load_weights(nn.Linear(1, 1), path)


def test_an_object_never_reaches_the_model_as_an_argument():
    path = save((torch.ones(1), Config()), "data.pt")
    with pytest.raises(TorchmedicError, match=r"a request holds an object \(.*Config\)"):
        load_data(path, nn.Bilinear(1, 1, 1), [])


def test_weights_with_a_wrong_checksum_are_not_loaded():
    path = save({"weight": torch.tensor([[1234.5]])}, "w.pt")
    path.write_bytes(path.read_bytes().replace(np.float32(1234.5).tobytes(), bytes(4)))
    with pytest.raises(TorchmedicError, match="is damaged"):
        load_weights(nn.Linear(1, 1, bias=False), path)


def npy_with_header(header):
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


@pytest.mark.parametrize(
    "content",
    [
        # Found by fuzzing: NumPy hands a header that it cannot parse to Python's tokenizer.
        npy_with_header(b"{'descr': '<f4', 'fortran_order': False, 'shape': (2, \n"),
        npy_with_header(b"{}\n    {}\n  {}\n"),
        # A bytearray, and a memo index, that would each take gigabytes.
        b"\x80\x05\x96" + (2**36).to_bytes(8, "little") + b".",
        b"\x80\x02Nr\xff\xff\xff\x7f.",
    ],
)
def test_a_malformed_file_gets_a_message(content):
    Path("bad").write_bytes(content)
    with pytest.raises(TorchmedicError, match="'bad' is damaged"):
        scan(Path("bad"))
