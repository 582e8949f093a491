"""Whether each call of `model` needs the one before, going by the source of its loop."""

import ast
import textwrap

import pytest

from torchmedic.engine.program.source import callee, calls_are_independent, mention
from torchmedic.records.recording import Frame


def stack(folder, source, *callees):
    path = folder / "job.py"
    path.write_text(textwrap.dedent(source))
    nodes = ast.walk(ast.parse(path.read_text()))
    calls = {ast.unparse(node.func): node for node in nodes if isinstance(node, ast.Call)}
    ends = [
        (calls[name].lineno, calls[name].end_lineno, calls[name].end_col_offset) for name in callees
    ]
    return [Frame(str(path), line, "", True, *end) for line, *end in ends]


@pytest.mark.parametrize(
    ("source", "independent"),
    [
        ("for x in xs:\n out.append(model(x))", True),
        ("out = [model(x) for x in xs]", True),
        ("for name in names:\n x = read(name)\n x = model(x)\n total += x", True),
        ("for x, y in pairs:\n if model(x) == y:\n  right += 1", True),
        ("for i in range(9):\n out[i] = torch.relu(model(torch.tensor(xs[i])))", True),
        ("for _ in range(9):\n x = model(x)", False),
        ("for x in xs:\n y, state = model(x, state)", False),
        ("for i in range(9):\n xs[i + 1] = model(xs[i])", False),
        (
            "while True:\n a = model(x).item()\n x, end = env.step(a)\n if end:\n  x = reset()",
            False,
        ),
        ("for _ in range(9):\n env.step(model(env.observe()).argmax())", False),
        ("for _ in range(9):\n ids.append(model(torch.tensor(ids[-8:])))", False),
        ("while low < high:\n if model(make(low)) > 0:\n  low += 1", False),
        ("model(x)", False),
    ],
)
def test_a_result_is_followed_through_the_loop(tmp_path, source, independent):
    assert calls_are_independent(stack(tmp_path, source, "model")) == independent


@pytest.mark.parametrize(
    ("body", "loop", "independent"),
    [
        ("x = self.model(x); self.results.append(x)", "agent.act(x)", True),
        ("self.state = self.model(x, self.state)", "agent.act(x)", False),
        ("return self.model(x)", "xs.append(agent.act(xs[-1]))", False),
    ],
)
def test_a_result_is_followed_out_of_a_method(tmp_path, body, loop, independent):
    source = f"def act(self, x):\n {body}\nfor x in range(9):\n {loop}"
    assert calls_are_independent(stack(tmp_path, source, "self.model", "agent.act")) == independent


def test_only_names_leave_the_source(tmp_path):
    source = "rows = read('a secret').dropna()\nGPT(\n use_cache=False)"
    [frame] = stack(tmp_path, source, "read('a secret').dropna")
    assert callee(frame) == ".dropna"
    assert mention(frame.file, "use_cache") == "job.py:3"
    assert mention(str(tmp_path / "gone.py"), "use_cache") == ""
