"""Targets, weights and data, loaded as a worker loads them."""

import argparse
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file, save_model
from torch import nn

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.settings import parse_settings
from torchmedic.engine.workloads import user_workload
from torchmedic.records.protocol.verify import ProbeInput
from torchmedic.worker.load import inspection
from torchmedic.worker.state import State
from torchmedic.worker.verify import accuracy

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit")

NET = """
import torch
from torch import nn

class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(7, 4), nn.Linear(4, 7, bias=False)
        self.head.weight = self.table.weight

    def forward(self, token_ids, gain):
        return {"out": [self.head(self.table(token_ids)) * gain]}

def build():
    return nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))

def with_inputs():
    return build(), [torch.ones(1, 3, 8, 8), torch.ones(1, 3, 9, 8)]

def bounded():
    model = nn.Identity()
    model.forward = lambda x: x + torch.ones(8)[: x.shape[1]]
    return model

def broken():
    return 1 / 0

def needs(size):
    pass

def weights():
    return build().state_dict()
"""
IMAGE = "1x3x8x8"


@pytest.fixture(autouse=True)
def net(in_scratch_folder, monkeypatch):
    """Loading a target changes the import path and adds the user's modules."""
    Path("net.py").write_text(NET)
    monkeypatch.setattr(sys, "path", list(sys.path))
    here = str(Path.cwd())
    yield
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if hasattr(module, "__dict__") else "").startswith(
            here
        ):
            del sys.modules[name]


def load(target, *inputs, **options):
    """A worker's state once it has run the model."""
    state = State(None)
    workload = user_workload(target, inputs, parse_settings(**options))
    state.info = inspection.describe(state, workload, {})
    return state


def test_a_target_may_print_import_its_neighbours_and_sit_in_a_path_with_spaces():
    folder = Path("my models")
    folder.mkdir()
    (folder / "blocks.py").write_text(NET)
    (folder / "the net.v2.py").write_text("from blocks import build\nprint('hello')\nm = build()")
    assert load("my models/the net.v2.py:m", IMAGE).info.kinds["Conv2d"] == 1


@pytest.mark.parametrize("target", ["shop/vision/model.py:build", "shop.vision.model:build"])
def test_a_target_may_import_from_its_package(target):
    Path("shop/vision").mkdir(parents=True)
    Path("shop/__init__.py").touch()
    Path("shop/vision/__init__.py").touch()
    Path("shop/blocks.py").write_text(NET)
    Path("shop/vision/model.py").write_text("import shop.blocks\nfrom ..blocks import build")
    assert load(target, IMAGE).info.kinds["Conv2d"] == 1


def test_two_workers_get_the_same_weights_and_requests_and_another_seed_gets_others():
    one, two, other = (load("net.py:build", "1x3x8..64x8", seed=seed) for seed in (1, 1, 2))
    assert torch.equal(one.model[0].weight, two.model[0].weight)
    assert torch.equal(one.requests.get(5).args[0], two.requests.get(5).args[0])
    assert not torch.equal(one.model[0].weight, other.model[0].weight)


def test_equal_ranges_get_one_draw_and_indices_fit_the_table():
    requests = load("net.py:Pair", "1x2..40", "gain=1x2..40x7").requests
    calls = [requests.get(index) for index in range(30)]
    assert all(call.args[0].shape == call.kwargs["gain"].shape[:2] for call in calls)
    assert len({call.args[0].shape for call in calls}) > 10
    assert max(call.args[0].max() for call in calls) == 6


def test_a_targets_own_inputs_are_replayed_in_order():
    requests = load("net.py:with_inputs").requests
    assert [requests.get(index).args[0].shape[2] for index in range(3)] == [8, 9, 8]


def test_a_shape_log_replaces_the_targets_own_inputs():
    Path("log").write_text("1x3x20x8\n1x3x10x8")
    state = load("net.py:with_inputs", shapes="log")
    assert [state.requests.get(index).args[0].shape[2] for index in range(3)] == [20, 10, 20]
    assert state.info.inputs == ["1x3x10..20x8:float32"]


@pytest.mark.parametrize("how", ["export", "script", "trace"])
def test_a_saved_model_gives_the_originals_output(how):
    model = load("net.py:Pair", "1x5", "1x5x7").model
    example = torch.tensor([[1, 2, 6]]), torch.ones(1, 3, 7)
    if how == "export":
        torch.export.save(torch.export.export(model, example), "saved model.pt2")
        assert load("saved model.pt2").info.inputs == ["1x3:int64", "1x3x7:float32"]
        state = load("saved model.pt2", "1x3", "1x3x7")
        expected = model(*example)["out"][0]
        assert torch.equal(state.model(*example)["out"][0], expected)
    else:
        model = nn.Sequential(model.table, model.head)
        script = torch.jit.script(model) if how == "script" else torch.jit.trace(model, example[0])
        script.save("model.pt")
        state = load("model.pt", "1x30:int64")
        assert torch.equal(state.model(example[0]), model(example[0]))
    assert state.requests.get(0).args[0].max() < 7
    accuracy.run_original(state, ProbeInput("random"), "reference.pt")
    found = accuracy.confirm_reference(state, ProbeInput("random"), "reference.pt", float64=True)
    assert found.agreement == "agrees"


def trained():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4))
    model[1].running_mean.normal_()
    return model.state_dict()


def prefixed(weights, prefix):
    return {prefix + name: value for name, value in weights.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda w: w,
        lambda w: prefixed(w, "module."),
        lambda w: prefixed(w, "_orig_mod.module."),
        lambda w: {"epoch": 3, "state_dict": prefixed(w, "module."), "loss": torch.ones(())},
        lambda w: {"ema": trained(), "model": w, "args": argparse.Namespace(lr=np.float64(1))},
        lambda w: {"state_dict": prefixed(w, "net.") | {"criterion.weight": torch.ones(4)}},
    ],
)
def test_weights_are_found_wherever_training_left_them(wrap):
    weights = trained()
    torch.save(wrap(weights), "best.pth")
    state = load("net.py:build", IMAGE, weights="best.pth")
    torch.testing.assert_close(state.model.state_dict(), weights, rtol=0, atol=0)
    assert "best.pth" in state.info.notes[0]


def test_tied_weights_load_from_safetensors():
    model = load("net.py:Pair", "1x5", "1x5x7", seed=1).model
    save_model(model, "w.safetensors")
    state = load("net.py:Pair", "1x5", "1x5x7", weights="w.safetensors")
    assert torch.equal(state.model.head.weight, model.table.weight)


def test_with_weights_the_report_no_longer_calls_them_random():
    torch.save(load("demo", "1x3x32x32").model.state_dict(), "w.pt")
    assert load("demo", "1x3x32x32", weights="w.pt").info.notes == ["The weights are from w.pt."]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda w: w.pop("0.bias"), "the file lacks 0.bias"),
        (lambda w: w.update({"2.weight": torch.ones(1)}), "the model lacks 2.weight"),
        (lambda w: w.update({"0.bias": torch.ones(9)}), r"0.bias has the shape \[9\] in the file"),
        (lambda w: w.clear(), "no state dict"),
    ],
)
def test_weights_that_do_not_fit_are_refused(change, message):
    change(weights := trained())
    torch.save(weights, "w.pt")
    with pytest.raises(TorchmedicError, match=message):
        load("net.py:build", IMAGE, weights="w.pt")


IMAGES = [torch.rand(1, 3, 8 + index, 8) for index in range(11)]


@pytest.mark.parametrize(
    ("name", "save", "count"),
    [
        ("a.npy", lambda f: np.save(f, IMAGES[0].numpy()), 1),
        ("a.npy", lambda f: np.save(f, IMAGES[0].numpy().astype(">f8")), 1),
        ("a.npz", lambda f: np.savez(f, *IMAGES), 11),
        ("a.npz", lambda f: np.savez_compressed(f, input=IMAGES[0], labels=[1]), 1),
        ("a.pt", lambda f: torch.save(IMAGES[0].clone().requires_grad_(), f), 1),
        ("a.pt", lambda f: torch.save([image.numpy() for image in IMAGES], f), 11),
        ("a.pt", lambda f: torch.save([{"input": image} for image in IMAGES], f), 11),
        ("a.safetensors", lambda f: save_file({f"s{i}": t for i, t in enumerate(IMAGES)}, f), 11),
    ],
)
def test_data_in_each_format_reaches_the_model_in_order(name, save, count):
    save(name)
    requests = load("net.py:build", data=name).requests
    for index in range(count + 1):
        assert torch.equal(requests.get(index).to(lambda input: input), IMAGES[index % count])


def test_named_and_numbered_arrays_are_a_models_arguments():
    ids, gain = np.array([[1, 2]]), np.ones((1, 2, 7), "f4")
    np.savez("named.npz", gain=gain, token_ids=ids)
    np.savez("numbered.npz", ids, gain)
    assert load("net.py:Pair", data="named.npz").requests.get(0).kwargs["token_ids"][0, 1] == 2
    assert load("net.py:Pair", data="numbered.npz").requests.get(0).args[0][0, 1] == 2


def test_input_cuts_a_data_set_into_batches_and_casts_it():
    samples = np.random.default_rng(0).integers(0, 255, (5, 3, 8, 8), np.uint8)
    np.save("set.npy", samples)
    requests = load("net.py:build", "2x3x8x8:float32", data="set.npy").requests
    assert len(requests.calls) == 2
    assert torch.equal(requests.get(1).args[0], torch.from_numpy(samples[2:4]).float())


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.parametrize("flag", ["data", "weights", "target"])
def test_no_file_runs_pickled_code(flag):
    torch.save({"x": Touches()}, "a.pt")
    np.save("a.npy", np.array([Touches()]))
    for name in ("a.pt", "a.npy"):
        with pytest.raises(TorchmedicError, match="pickle"):
            load(name) if flag == "target" else load("net.py:build", IMAGE, **{flag: name})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("words", "options", "message"),
    [
        (["gone.py:build"], {}, "target file 'gone.py' does not exist"),
        (["gone.pt2"], {}, "target file 'gone.pt2' does not exist"),
        (["net.py"], {}, "such as net.py:build"),
        (["resnet50"], {}, "'resnet50' is not a target"),
        (["no.such:build"], {}, "importing 'no.such' failed"),
        (["net.py:biuld"], {}, "did you mean 'build'"),
        (["net.py:broken"], {}, "ZeroDivisionError"),
        (["net.py:needs"], {}, "cannot be called without arguments"),
        (["net.py:weights"], {}, "a state dict goes to --weights"),
        (["net.py:build"], {}, "comes with no inputs"),
        (["net.py:build", "1x5x8x8"], {}, "--input 1x5x8x8 does not fit the model: 0 raised"),
        (["net.py:bounded", "1x2..9"], {}, "does not fit the model at 1x9"),
        (["net.py:Pair", "token_id=1x3"], {}, "did you mean 'token_ids'"),
        (["net.py:Pair", "gain=1", "gain=2"], {}, "names 'gain' twice"),
        (["net.py:build", "w.pt"], {}, "goes to --data"),
        (["w.pt"], {}, "net.py:build --weights w.pt"),
        (["cut.pt"], {}, "cannot load the target 'cut.pt'"),
        (["net.py:build"], {"data": "gone.npy"}, "--data 'gone.npy' does not exist"),
        (["net.py:build"], {"data": "cut.pt"}, "cut short"),
        (["net.py:build"], {"data": "net.py"}, "no tensors in a known format"),
        (["net.py:build"], {"data": "w.pt"}, "the model takes input"),
        (["net.py:build"], {"data": "flat.npy"}, "--data flat.npy does not fit the model"),
        (["net.py:build", IMAGE], {"data": "flat.npy"}, "2x2, which does not fit --input 1x3x8x8"),
        (["net.py:build"], {"shapes": "log"}, "--shapes does not fit the model at 1x5x8x8"),
        (["net.py:build"], {"data": "w.pt", "shapes": "log"}, "give one of them"),
    ],
)
def test_bad_input_gets_a_message_that_names_it(words, options, message):
    torch.save(trained(), "w.pt")
    np.save("flat.npy", np.ones((2, 2)))
    Path("cut.pt").write_bytes(Path("w.pt").read_bytes()[:200])
    Path("log").write_text("1x5x8x8")
    with pytest.raises(TorchmedicError, match=message):
        load(*words, **options)


@pytest.mark.parametrize("target", ["torchvision:resnet18", "timm:resnet18", "hf:bert"])
def test_a_missing_extra_is_named(target, monkeypatch):
    for name in ("torchvision", "timm", "transformers"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(TorchmedicError, match=r"its extra \[(vision|hf)\]"):
        load(target)


def test_vision_libraries_give_default_inputs_and_suggest_names():
    timm = pytest.importorskip("timm")
    state = load("torchvision:squeezenet1_1")
    assert state.info.inputs == ["1x3x224x224:float32"]
    assert "random weights" in state.info.notes[0]
    torch.save(timm.create_model("resnet10t").state_dict(), "w.pt")
    assert load("timm:resnet10t", weights="w.pt").info.inputs == ["1x3x176x176:float32"]
    for library in ("torchvision", "timm"):
        with pytest.raises(TorchmedicError, match="did you mean 'resnet50'"):
            load(f"{library}:resnet-50")


ENCODER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TEXT = ENCODER | {"vocab_size": 30, "max_position_embeddings": 34, "intermediate_size": 8}
VISION = ENCODER | {"image_size": 16, "patch_size": 8, "intermediate_size": 8}
BOTH = {"d_model": 12, "vocab_size": 30, "encoder_layers": 1, "decoder_layers": 1}
BOTH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2}
T5 = {"d_model": 8, "d_ff": 8, "num_layers": 1, "vocab_size": 30}


@pytest.mark.parametrize(
    ("kind", "config", "inputs", "expected"),
    [
        ("RobertaModel", TEXT, [], "input_ids=1x32 attention_mask=1x32"),
        ("RobertaModel", TEXT, ["1x4..9"], "1x4..9"),
        ("ViTForImageClassification", VISION, [], "pixel_values=1x3x16x16"),
        (
            "T5ForConditionalGeneration",
            T5,
            ["input_ids=1x9"],
            "input_ids=1x9 decoder_input_ids=1x16",
        ),
        ("BartForSequenceClassification", BOTH, [], "input_ids=1x128 attention_mask=1x128"),
        (
            "CLIPModel",
            {"text_config": TEXT, "vision_config": VISION},
            [],
            "input_ids=1x32 pixel_values=1x3x16x16 attention_mask=1x32",
        ),
    ],
)
def test_hugging_face_models_run_on_their_default_inputs(kind, config, inputs, expected):
    model = getattr(pytest.importorskip("transformers"), kind)
    model(model.config_class(**config)).save_pretrained("saved")
    state = load("hf:saved", *inputs)
    assert type(state.model) is model
    assert " ".join(text.partition(":")[0] for text in state.info.inputs) == expected


def test_the_command_line_gives_one_message_the_users_frames_and_status_2(cli):
    Path("bad.py").write_text("print('noise')\nimport absent_library")
    done = cli("doctor", "bad.py:build", "--threads", 1)
    assert (done.returncode, done.stdout, done.stderr.count("error:")) == (2, "", 1)
    assert "No module named 'absent_library'" in done.stderr
    assert done.stderr.count('File "') == 1 and 'bad.py", line 2' in done.stderr
    done = cli("doctor", "net.py:build", "--shapes", "gone.csv")
    assert done.returncode == 2 and done.stderr.startswith("error: --shapes 'gone.csv' does not")
