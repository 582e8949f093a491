"""Images, audio and text as `--data`, lists as `--input`, and the default inputs of `hf:`."""

from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.cluster import uploads
from torchmedic.engine.settings import parse_settings
from torchmedic.engine.workloads import user_workload
from torchmedic.worker.load import inspection, media, samples, variant
from torchmedic.worker.state import State
from torchmedic.workloads.shapes import parse_input, parse_inputs
from torchmedic.workloads.workload import RUN_FOLDER_VARIABLE

SMALL = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BOTH = {"d_model": 8, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8}
BOTH |= {"encoder_attention_heads": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 8}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "café", "#"]
CNN = "torchvision:squeezenet1_1"


def load(target, *inputs, run=True, **options):
    state = State(None)
    workload = user_workload(target, inputs, parse_settings(**options))
    if run:
        state.info = inspection.describe(state, workload, {})
    else:
        variant.build(state, workload)
    return state


def save(kind, processor=None, **config):
    model = getattr(pytest.importorskip("transformers"), kind)
    model(model.config_class(**config)).save_pretrained("saved")
    if processor:
        processor.save_pretrained("saved")
    return "hf:saved"


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


@pytest.fixture
def bert(transformers):
    Path("words").mkdir()
    Path("words/vocab.txt").write_text("\n".join(WORDS), encoding="utf-8")
    tokenizer = transformers.BertTokenizer.from_pretrained("words", do_lower_case=False)
    return save("BertModel", tokenizer, **SMALL, vocab_size=10, max_position_embeddings=12)


@pytest.fixture
def photos():
    Path("photos/cats").mkdir(parents=True)
    pixels = np.random.default_rng(0).integers(256, size=(3, 30, 40, 3), dtype=np.uint8)
    for name, each in zip(["a.png", "b.PNG", "cats/c.png"], pixels, strict=True):
        Image.fromarray(each).save(f"photos/{name}")
    for name in (".DS_Store", "._a.png", "labels.csv", "broken.jpg"):
        Path("photos", name).write_bytes(b"\0\1")
    return [Image.fromarray(each) for each in pixels]


def token_ids(state):
    return [call.kwargs["input_ids"].tolist() for call in state.requests.calls]


def test_a_folder_of_images_goes_through_torchvisions_transforms(photos):
    transform = pytest.importorskip("torchvision").models.SqueezeNet1_1_Weights.DEFAULT.transforms()
    state = load(CNN, data="photos")
    for call, photo in zip(state.requests.calls, photos, strict=True):
        assert torch.equal(call.args[0], transform(photo)[None])
    assert "3 requests, from 3 of its 4 images. Left out: broken.jpg" in state.info.notes[0]
    assert "photos/cats/c.png" in "".join(uploads.pack([state.workload]))


def test_input_sets_the_batch_and_must_hold_the_preprocessed_size(photos):
    pytest.importorskip("torchvision")
    assert load(CNN, "2x3x224x224", data="photos").info.inputs == ["2x3x224x224:float32"]
    with pytest.raises(TorchmedicError, match="makes 1x3x224x224 of --data 'photos'"):
        load(CNN, "1x3x64x64", data="photos")
    with pytest.raises(TorchmedicError, match="holds 3 images, too few"):
        load(CNN, "8x3x224x224", data="photos")


def test_timm_and_hugging_face_use_their_own_preprocessing(photos, transformers):
    timm = pytest.importorskip("timm")
    model = timm.create_model("resnet10t")
    torch.save(model.state_dict(), "w.pt")
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    state = load("timm:resnet10t", weights="w.pt", data="photos/a.png")
    assert torch.equal(state.requests.get(0).args[0][0], transform(photos[0]))

    processor = transformers.ViTImageProcessor(size={"height": 16, "width": 16})
    vit = save("ViTModel", processor, **SMALL, image_size=16, patch_size=8)
    expected = processor(photos[2], return_tensors="pt").pixel_values
    assert torch.equal(load(vit, data="photos").requests.get(2).kwargs["pixel_values"], expected)


def test_a_detector_gets_lists_of_images(photos):
    pytest.importorskip("torchvision")
    detector = "torchvision:ssdlite320_mobilenet_v3_large"
    for inputs, options in [((), {"data": "photos"}), (("3x30x40",), {})]:
        (images,) = load(detector, *inputs, run=False, **options).requests.get(0).args
        assert type(images) is list and [image.shape for image in images] == [(3, 30, 40)]


def test_images_come_out_upright_in_the_models_channels():
    grey = np.arange(6, dtype=np.uint8).reshape(2, 3) * 40
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned clockwise.
    Image.fromarray(grey).save("turned.png", exif=exif)
    Image.fromarray(grey).convert("RGBA").save("alpha.png")
    Image.fromarray(grey.astype(np.uint16) * 257).save("deep.png")
    for name, expected in [("turned", np.rot90(grey, -1)), ("alpha", grey), ("deep", grey)]:
        image = np.asarray(media.read_image(Path(f"{name}.png"), 3))
        assert np.array_equal(image, np.stack([expected] * 3, -1))
    assert np.array_equal(media.read_image(Path("alpha.png"), 1), grey)


def test_audio_is_mixed_down_resampled_and_cut(transformers, monkeypatch):
    soundfile = pytest.importorskip("soundfile")
    monkeypatch.setattr(media, "MAX_AUDIO_SECONDS", 1)

    def tone(rate, seconds):
        return np.sin(2 * np.pi * 440 * np.arange(int(rate * seconds)) / rate) / 2

    Path("clips").mkdir()
    soundfile.write("clips/a.WAV", np.stack([tone(44100, 2), 0 * tone(44100, 2)], 1), 44100)
    soundfile.write("clips/b.flac", tone(8000, 0.5), 8000)
    soundfile.write("clips/empty.wav", [], 8000)
    Image.new("RGB", (4, 4)).save("clips/cover.jpg")
    extractor = transformers.Wav2Vec2FeatureExtractor(do_normalize=False)
    model = save(
        "Wav2Vec2Model", extractor, **SMALL, conv_dim=[4] * 7, num_conv_pos_embedding_groups=2
    )
    state = load(model, data="clips")
    first, second = (call.kwargs["input_values"][0].numpy() for call in state.requests.calls)
    assert np.allclose(first[50:-50], tone(16000, 1)[50:-50] / 2, atol=2e-3)
    assert np.allclose(second[50:-50], tone(16000, 0.5)[50:-50], atol=2e-3)
    assert "empty.wav (shorter" in state.info.notes[0] and "first 1 s of 1 " in state.info.notes[0]
    assert load(model, "2x1..16000", data="clips").info.inputs == ["input_values=2x16000:float32"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "windows-1252"])
def test_each_line_of_text_is_a_request(bert, encoding):
    Path("lines.TXT").write_bytes(f"the café\r\n\r\n# cat \r\n{'sat ' * 50}".encode(encoding))
    expected = [[[2, 5, 8, 3]], [[2, 9, 6, 3]], [[2, *[7] * 8, 3]]]
    assert token_ids(load(bert, data="lines.TXT")) == expected


def test_input_batches_pads_and_cuts_text(bert):
    Path("lines.txt").write_text("cat\nthe cat\nthe cat sat sat sat\nsat\ncat\n")
    batches = token_ids(load(bert, "input_ids=2x1..5", data="lines.txt"))
    assert batches == [[[2, 6, 3, 0], [2, 5, 6, 3]], [[2, 5, 6, 7, 3], [2, 7, 3, 0, 0]]]
    assert load(bert, "2x8", data="lines.txt").info.inputs[0] == "input_ids=2x8:int64"


def test_many_samples_are_drawn_from_and_decoded_once_in_a_run(bert, monkeypatch):
    monkeypatch.setattr(samples, "MAX_REQUESTS", 10)
    monkeypatch.setenv(RUN_FOLDER_VARIABLE, str(Path.cwd()))
    Path("lines.txt").write_text("cat\n" * 50 + "sat\n" * 50)
    first = load(bert, data="lines.txt")
    assert {ids[0][1] for ids in token_ids(first)} == {6, 7}
    assert "10 requests, from 10 of its 100 lines" in first.info.notes[0]
    Path("lines.txt").write_text("the\n")
    assert token_ids(load(bert, data="lines.txt")) == token_ids(first)


def test_samples_that_cannot_be_used_name_the_cause(bert, photos):
    Path("blank.txt").write_text("\n \n")
    Path("empty").mkdir()
    for target, data, cause in [
        (bert, "photos", "holds images, for which hf:saved has no preprocessing"),
        (bert, "blank.txt", "holds no text"),
        (bert, "photos/labels.csv", "is a table"),
        (bert, "empty", "no images, audio files or tensors"),
        (CNN, "photos/broken.jpg", r"broken.jpg \(not an image"),
        ("demo", "photos", "only hf:, timm: and torchvision:"),
    ]:
        with pytest.raises(TorchmedicError, match=cause):
            load(target, data=data)


def test_a_model_saved_without_its_tokenizer_takes_no_text():
    Path("lines.txt").write_text("cat\n")
    with pytest.raises(TorchmedicError, match="Tokenizer"):
        load(save("BertModel", **SMALL, vocab_size=9), data="lines.txt")


@pytest.mark.filterwarnings("ignore:At least one mel filter")
@pytest.mark.parametrize(
    ("kind", "config", "extractor", "options", "shape"),
    [
        (
            "ASTModel",
            SMALL | {"max_length": 40, "num_mel_bins": 20},
            "ASTFeatureExtractor",
            {"max_length": 40, "num_mel_bins": 20},
            "input_values=1x40x20:",
        ),
        ("Wav2Vec2BertModel", SMALL, "SeamlessM4TFeatureExtractor", {}, "x160:"),
        (
            "Speech2TextModel",
            BOTH | {"vocab_size": 9, "conv_channels": 8},
            "Speech2TextFeatureExtractor",
            {},
            "x80:",
        ),
    ],
)
def test_speech_models_run_on_their_default_inputs(
    transformers, kind, config, extractor, options, shape
):
    processor = getattr(transformers, extractor)(**options)
    assert shape in load(save(kind, processor, **config)).info.inputs[0]


def test_the_processor_decides_the_default_image_size(transformers):
    processor = transformers.BitImageProcessor(crop_size={"height": 28, "width": 28})
    model = save("Dinov2Model", processor, **SMALL, image_size=70, patch_size=14)
    assert load(model).info.inputs == ["pixel_values=1x3x28x28:float32"]


def test_brackets_around_sizes_with_an_x_are_a_list():
    specs = parse_inputs(["images=[3x4x5, 3x8..16/8x5]:half", "[1, 3]"])
    texts = ["images=[3x4x5]:float16", "images=+[3x8..16/8x5]:float16", "1x3"]
    assert [str(spec) for spec in specs] == texts
    assert [parse_input(text) for text in texts] == specs
    for text, cause in [("+[3x4]", "none comes before"), ("[3x4,]x", "list of tensors like")]:
        with pytest.raises(TorchmedicError, match=cause):
            parse_inputs([text])


def test_a_model_gets_the_list_that_input_describes():
    Path("listed.py").write_text(
        "import torch\n"
        "class Net(torch.nn.Module):\n"
        "    def forward(self, images, token_ids):\n"
        "        assert type(images) is list and token_ids.dtype == torch.int64\n"
        "        return [image.sum() for image in images]\n"
    )
    requests = load("listed.py:Net", "[3x4x5,3x8..16/8x5]", "1x2").requests
    assert requests.shapes_of(requests.probe("random", "large")) == [[3, 4, 5], [3, 16, 5], [1, 2]]
    torch.save((torch.ones(6, 3, 4), torch.ones(6, 2).long()), "stack.pt")
    calls = load("listed.py:Net", "[3x4]", "2", data="stack.pt").requests.calls
    assert len(calls) == 6 and calls[0].args[0][0].shape == (3, 4)
    with pytest.raises(TorchmedicError, match="brackets make a list"):
        load("demo", "[1x3x32x32]")
