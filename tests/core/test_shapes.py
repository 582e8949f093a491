"""`--input`, `--shapes`, amounts and text files, in the spellings that people have."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from properties import seeded

from torchmedic.catalog.recipe import load_recipe
from torchmedic.core import files
from torchmedic.core.errors import TorchmedicError
from torchmedic.core.units import parse_size, parse_time
from torchmedic.engine.settings import parse_settings
from torchmedic.engine.workloads import user_workload
from torchmedic.workloads import shapelog
from torchmedic.workloads.replay import Packed
from torchmedic.workloads.shapes import ITEM_BYTES, InputSpec, parse_input

SPELLINGS = [
    lambda shape: "x".join(map(str, shape)),
    lambda shape: " X ".join(map(str, shape)),
    lambda shape: "×".join(map(str, shape)),
    lambda shape: ",".join(map(str, shape)),
    lambda shape: "; ".join(map(str, shape)),
    lambda shape: "\t".join(map(str, shape)),
    lambda shape: str(tuple(shape)),
    lambda shape: str(list(shape)),
    lambda shape: f"torch.Size({list(shape)})",
]
sizes = st.integers(1, 300)


def replayed(content, inputs=(), name="log.txt"):
    """What a worker gets from a log: its `--input` texts, and its requests."""
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    workload = user_workload("demo", inputs, parse_settings(shapes=name))
    log = Packed(workload.replay, [len(parse_input(text).dims) for text in workload.inputs])
    return list(workload.inputs), [log.request(index) for index in range(log._length)]


@seeded
@given(st.lists(sizes, min_size=1, max_size=4), st.sampled_from(SPELLINGS))
def test_every_spelling_of_a_shape_gives_that_shape(shape, spell):
    assert parse_input(spell(shape)).dims == tuple((size, size) for size in shape)


@seeded
@given(
    st.lists(st.tuples(sizes, sizes).map(lambda ends: tuple(sorted(ends))), max_size=3),
    st.sampled_from([None, "x", "input_ids"]),
    st.sampled_from([None, *ITEM_BYTES]),
)
def test_a_printed_input_reads_back(dims, name, dtype):
    spec = InputSpec(tuple(dims), name, dtype)
    assert parse_input(str(spec)) == spec


@seeded
@given(
    st.integers(1, 4).flatmap(
        lambda rank: st.lists(st.lists(sizes, min_size=rank, max_size=rank), min_size=1, max_size=5)
    ),
    st.sampled_from(SPELLINGS),
    st.sampled_from(["", "shape", "Shapes seen in production, May", "# a comment: 9x9"]),
    st.sampled_from(["\n", "\r\n", "\r", "\n\n", "  # slow\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
)
def test_a_log_gives_its_shapes_however_it_was_saved(shapes, spell, title, end, encoding):
    text = end.join([title, *map(spell, shapes), ""])
    assert replayed(text.encode(encoding))[1] == [[shape] for shape in shapes]


@settings(seeded, max_examples=150)
@given(st.text('0123x×,;.:=()[]{}" \t\n#-ab', max_size=24) | st.text(max_size=12))
def test_any_text_is_read_or_refused_with_our_error(text):
    for read, right in [
        (lambda: parse_input(text), lambda spec: parse_input(str(spec)) == spec),
        (lambda: replayed(text)[1], bool),
        (lambda: parse_time(text, "--budget"), lambda seconds: seconds > 0),
        (lambda: parse_size(text, "--kill-memory"), lambda size: size > 0),
    ]:
        try:
            assert right(read())
        except TorchmedicError as error:
            assert error.message.startswith("--")


@seeded
@given(st.integers(1, 10**6), st.sampled_from(["", " "]))
def test_units_scale_an_amount(amount, gap):
    assert parse_time(f"{amount}{gap}m", "") == 60 * parse_time(amount, "") == 60 * amount
    assert parse_size(f"{amount}{gap}MiB", "") == parse_size(f"{amount}M", "") == amount << 20
    assert parse_size(f"{amount}{gap}kB", "") == 1000 * amount


@pytest.mark.parametrize(
    "text",
    [
        "batch,channels,height,width\n1,3,200,320\n1,3,64,320",
        "Shapes;;;\n;;;\nN;C;H;W;\n1;3;200;320;\n;;;\n1;3;64;320;",
        ",n,c,h,w,latency_ms\n0,1,3,200,320,12.5\n1,1,3,64.0,320,4",
        "requestId\tn\tc\th\tw\n71\t1\t3\t200\t320\n72\t1\t3\t64\t320",
        'timestamp,shape,took\n2025-01-01 10:00,"1,3,200,320",9\n2025-01-02,"1,3,64,320",8',
        "id,input,output\n1,(1, 3, 200, 320),(1, 10)\n2,(1, 3, 64, 320),(1, 10)",
        "ts shape\n10:00:01 1x3x200x320\n10:00:02 1x3x64x320",
        "```csv\nwidth,height,channels,batch\n320,200,3,1\n320,64,3,1\n```",
        "#,shape,latency\n,,ms\n1,1x3x200x320,4\n2,1x3x64x320,5",
        "shape\n1x3x200x320\nshape\n1x3x64x320",
        '{"ts": 5, "shape": [1, 3, 200, 320]}\n{"shape": "1x3x64x320", "ts": 6, "note": "# x"}',
        '{"n": 1, "c": 3, "h": 200, "w": 320}\n{"w": 320, "h": 64, "c": 3, "n": 1}',
        '"1x3x200x320"\n[[1, 3, 64, 320]]',
        'shape,note\n1x3x200x320,"slow, unlike\n1x3x8x8"\n1x3x64x320,a 5" screen',
        '```json\n// May\n[{"shape": [1, 3, 200, 320]}, {"shape": [1, 3, 64, 320]}]\n```\n',
    ],
)
def test_tables_and_json_lines_give_the_clean_logs_result(text):
    assert replayed(text) == (["1x3x64..200x320"], [[[1, 3, 200, 320]], [[1, 3, 64, 320]]])


def test_a_title_with_a_comma_is_not_a_column_of_shapes():
    assert replayed("Shapes seen in production, May\n1,37")[1] == [[[1, 37]]]


def test_a_json_array_is_a_list_of_requests():
    assert replayed(json.dumps([[1, 5], [1, 7]], indent=1), name="a.json")[1] == [
        [[1, 5]],
        [[1, 7]],
    ]


@pytest.mark.parametrize(
    "text",
    [
        "ids=1x5 mask=2x5\nmask=2x7, ids=1x7",
        "ids: (1, 5); mask: (2, 5)\nids: (1, 7); mask: (2, 7)",
        "ids_shape,mask_shape\n1x5,2x5\n1x7,2x7",
        '{"ids": [1, 5], "mask": [2, 5]}\n{"mask": [2, 7], "ids": [1, 7]}',
        '{"inputs": {"ids": {"shape": [1, 5]}, "mask": [2, 5]}}\n{"ids": [1, 7], "mask": [2, 7]}',
    ],
)
def test_a_line_may_name_several_inputs(text):
    assert replayed(text) == (["ids=1x5..7", "mask=2x5..7"], [[[1, 5], [2, 5]], [[1, 7], [2, 7]]])


def test_input_gives_a_log_its_names_and_dtypes():
    inputs, log = replayed("a=1x5 b=2x6", ["b=1x1:bool", "a=1x1:int64"])
    assert (inputs, log) == (["b=2x6:bool", "a=1x5:int64"], [[[2, 6], [1, 5]]])


def test_a_log_of_image_sizes_fills_equal_ranges_apart():
    assert replayed("width,height\n30,20", ["1x3x8..99x8..99"])[1] == [[[1, 3, 20, 30]]]


def test_lines_with_equal_sizes_do_not_hide_another_order_of_inputs():
    assert replayed("a=1x5 b=1x5\nb=1x5 a=1x5\nb=1x6 a=1x7")[1][2] == [[1, 7], [1, 6]]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_a_recipe_may_be_pasted_from_a_page_and_saved_on_windows(encoding):
    text = "```toml\r\nformat =\xa01\r\n[knobs]\r\nlayout = \u201cChannels-Last\u201d\r\n```"
    Path("r.toml").write_bytes(text.encode(encoding))
    assert load_recipe(Path("r.toml")).variant.knobs == {"layout": "channels_last"}


def test_a_log_of_lengths_fills_the_ranges_of_input():
    inputs, log = replayed("length\n37\n9", ["ids=1x8..512:int64", "mask=1x8..512"])
    assert inputs == ["ids=1x9..37:int64", "mask=1x9..37"]
    assert log == [[[1, 37], [1, 37]], [[1, 9], [1, 9]]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1x3x22Ox224\n1x3x8x8", "line 1: .*'22o' is not a size"),
        ("lx3x8x8\n1x3x8x8", "line 1"),
        ("# log\n\n1x3x8x8\n1x3x8", "line 4: .*rank is 3, and line 3 has 4"),
        ("1x3x8x8\nTotal", "line 2"),
        ("1x3x1,024x8", "line 1: .*thousands"),
        ("7,1x3x8x8", "line 1: .*mixes separators"),
        ("1x3x0x8", "at least 1"),
        ("1x3x-1x8", "'-1' is not a size"),
        ("1x8..9", "ranges belong in --input"),
        ("n,h\n1,\n1,2\n", "line 3"),
        ("n,h,w\n1,2,3\n1,,3", "line 3: .*'h' is missing"),
        ("shape,count\n1x8,40", "no order to replay"),
        ('{"shape": [1, 8]}\n{"shape": [1,', "line 2: .*not JSON"),
        ('{"ids": [1, 8], "mask": [null, 8]}', "line 1: .*'none' is not a size"),
        ("1x8 1x8\n1x8", "line 2: .*number of inputs"),
        ("1x8\n99999x99999x99", "line 2: .*the limit is 64.0 GiB"),
        ("1x8\n999999x999999", "spans .*the limit is 64.0 GiB"),
        ("1x8\n1x08", "line 2: .*thousands"),
        ("n,len\nNaN,8\n1,8", "line 2: .*'NaN' is not a size"),
        ("size,len\n,8\n1,8", "line 2: .*'size' is missing"),
        ("n,len\n#REF!,8\n1,8", "line 2: .*'#REF!' is not a size"),
        ('n,len\n1,"1,200"', "line 2: .*'1,200' is not a size"),
        ('[{"shape": [1, 8]},]', "is not valid JSON"),
        ('shape,note\n1x8,"slow\n1x9,fast', "line 2: a quote is never closed"),
        ("just words\n", "holds no shape"),
        ("", "holds no shape"),
        (b"\x93NUMPY\x01\x00", "is not text"),
    ],
)
def test_a_bad_log_is_refused_with_the_line_and_the_cause(text, message):
    with pytest.raises(TorchmedicError, match=message):
        replayed(text)


TABLE = "time,n,c,h,w,ms\n10:02,1,3,480,640,12\n10:03,2,3,1080,1920,40\n10:04,1,3,720,1280,20\n"


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (TABLE + "Total,4,9,2280,3840,72", 5),
        (TABLE + "Gesamt,4,9,2280,3840,72", 5),
        (TABLE + ",4,9,2280,3840,72\n,,,,,", 5),
        (TABLE + "Average,1,3,760,1280,24", 5),
        (TABLE + "Monday total,4,9,2280,3840,72\n10:05,1,3,8,8,1", 5),
        (TABLE.replace("ms\n", "ms\nall,4,9,2280,3840,72\n"), 2),
        ("1;3;8;8\n1;3;9;8\n2;6;17;16", 3),
        ("id,shape,ms\n1,1x8,5\nTOTAL:,,5", 3),
    ],
)
def test_a_spreadsheets_total_is_never_read_as_a_request(text, line):
    with pytest.raises(TorchmedicError, match=f"line {line}: .*(a summary|a total)"):
        replayed(text)


@pytest.mark.parametrize(
    "text",
    [
        "n,len\n1,128\n2,256\n3,384",
        "1x1x128\n2x2x256\n3x3x384",
        "pooling,n,len\ncls,1,8\nmean,1,9\nmax,1,7",
    ],
)
def test_requests_that_only_resemble_a_total_are_read(text):
    assert len(replayed(text)[1]) == 3


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("text", ["1×37", "[]", "# Größe \u2013 “été”\n1×3", "1x8 # \x1b[0m", ""])
def test_even_the_shortest_text_reads_back_in_each_encoding(text, encoding):
    Path("text").write_bytes(text.encode(encoding))
    assert files.read_text(Path("text"), "log") == text


def test_a_log_that_contradicts_input_is_refused():
    with pytest.raises(TorchmedicError, match="starts with 1x8, which does not fit --input 1x3x4"):
        replayed("1x8", ["1x3x4"])


def test_files_past_a_limit_are_refused(monkeypatch):
    with Path("huge.txt").open("wb") as file:
        file.truncate(files.MAX_TEXT_BYTES + 2**20)
    with pytest.raises(TorchmedicError, match="holds 257 MiB; the limit is 256 MiB"):
        user_workload("demo", (), parse_settings(shapes="huge.txt"))
    with pytest.raises(TorchmedicError, match="characters long"):
        replayed("1x" * 60_000)
    monkeypatch.setattr(shapelog, "MAX_LINES", 3)
    with pytest.raises(TorchmedicError, match="over 3 lines"):
        replayed("1x8\n" * 4)


def test_a_long_log_adds_nothing_to_what_a_worker_is_sent():
    Path("log").write_text("".join(f"1x{1 + line % 977}\n" for line in range(100_000)))
    workload = user_workload("demo", (), parse_settings(shapes="log"))
    assert len(json.dumps(vars(workload))) < 500
    log = Packed(workload.replay, [2])
    assert [log.request(i)[0][1] for i in (0, 99_999, 100_001)] == [1, 1 + 99_999 % 977, 2]
    assert [log.probe(size)[0][1] for size in ("small", "large")] == [1, 977]


@pytest.mark.parametrize("output", ["json", "html"])
@pytest.mark.parametrize("source", ["data", "shapes", "weights"])
def test_an_output_never_replaces_an_input(output, source):
    Path("mine").write_text("1x8")
    Path("link").symlink_to("mine")
    with pytest.raises(TorchmedicError, match="would overwrite an input"):
        parse_settings(**{source: "mine", output: "link"})
    assert Path("mine").read_text() == "1x8"


def test_an_output_never_replaces_a_target_or_what_it_may_import():
    Path("model.saved").write_text("model")
    Path("blocks.py").write_text("code")
    with pytest.raises(TorchmedicError, match="would overwrite an input"):
        user_workload("model.saved", (), parse_settings(json="model.saved"))
    with pytest.raises(TorchmedicError, match="a model or its code"):
        parse_settings(json="blocks.py")
