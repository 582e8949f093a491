"""One call of one torch operator, as plain data and as a script that needs only torch.

A case has a `function`, its `args` and `kwargs`, and `init` if the function is a layer's class.
Among the arguments, `{"shape": …}` is a tensor and `{"code": …}` a constant such as a dtype.
"""

import math
import string
import textwrap
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

Case = dict[str, Any]
_FLOORS = {"bfloat16": 2**-5, "float16": 2**-8}


def is_tensor(value: Any) -> bool:
    return isinstance(value, dict) and "shape" in value


def tensors_of(case: Case) -> list[dict[str, Any]]:
    def walk(value: Any) -> Iterator[dict[str, Any]]:
        if is_tensor(value):
            yield value
        elif isinstance(value, list):
            for item in value:
                yield from walk(item)

    return list(walk([*case["args"], *case["kwargs"].values()]))


def _arguments(args: list[Any], kwargs: Mapping[str, Any], tensor: Callable[[Any], str]) -> str:
    def code(value: Any) -> str:
        if isinstance(value, list):
            return f"({', '.join(map(code, value))}{',' if len(value) == 1 else ''})"
        if isinstance(value, dict):
            return tensor(value) if is_tensor(value) else str(value["code"])
        finite = not isinstance(value, float) or math.isfinite(value)
        return repr(value) if finite else f"float('{value}')"

    return ", ".join([*map(code, args), *(f"{k}={code(v)}" for k, v in kwargs.items())])


def describe(case: Case) -> str:
    """On one line: `conv2d(<1x1x3x2 channels_last>, <1x1x3x3>, None, (1, 2))`."""

    def tensor(spec: dict[str, Any]) -> str:
        layout = spec["layout"] if isinstance(spec["layout"], str) else "permuted"
        extras = [word for word in (spec["dtype"], layout) if word not in ("float32", "contiguous")]
        return f"<{' '.join(['x'.join(map(str, spec['shape'])) or 'scalar', *extras])}>"

    name = case["function"].rpartition(".")[2]
    return f"{name}({_arguments(case['args'], case['kwargs'], tensor)})"


def _make(spec: dict[str, Any], number: int, data: bool) -> str:
    shape, layout, values = spec["shape"], spec["layout"], spec["values"]
    order = layout if isinstance(layout, list) else range(len(shape))
    size = tuple(shape[dim] for dim in order)
    if data:
        code = f"torch.load(DATA)[{number}]"
    else:
        if values == "positive":
            code = f"(torch.rand({size}) + 0.5)"
        elif "float" not in spec["dtype"]:
            code = f"torch.randint({values[0]}, {values[1] + 1}, {size})"
        else:
            mean, spread = values
            usual = (mean, spread) == (0, 1)
            code = f"torch.randn({size})" if usual else f"({mean} + {spread} * torch.randn({size}))"
        code += "" if spec["dtype"] in ("float32", "int64") else f".to(torch.{spec['dtype']})"
        if isinstance(layout, list):
            code += f".permute({tuple(layout.index(dim) for dim in range(len(shape)))})"
        elif layout == "channels_last":
            code += f".to(memory_format=torch.channels_last{'_3d' if len(shape) == 5 else ''})"
    code += ".to_mkldnn()" if layout == "blocked" else ""
    return code + (".requires_grad_()" if spec["grad"] else "")


def script(
    case: Case,
    title: str = "",
    origin: str = "",
    environment: Mapping[str, str] | None = None,
    patience: float = 60,
) -> str:
    """With `case["data"]`, it reads its tensors from a file named like itself, ending in .pt."""
    specs, data = tensors_of(case), bool(case.get("data"))
    names = {id(spec): f"x{number}" for number, spec in enumerate(specs)}
    arguments = _arguments(case["args"], case["kwargs"], lambda spec: names[id(spec)])
    body = [f"return {case['function']}({arguments})"]
    if "init" in case:
        layer = f"{case['function']}({_arguments([], case['init'], str)})"
        body = ["torch.manual_seed(0)", f"layer = {layer}"]
        body.append(f"return layer.eval().to(x0.dtype)({arguments})")
    imports = ["import faulthandler", *(["import os"] if environment or data else []), "import sys"]
    setup = [f"os.environ[{name!r}] = {value!r}" for name, value in (environment or {}).items()]
    setup += ['DATA = os.path.splitext(__file__)[0] + ".pt"'] if data else []

    def prose(text: str) -> str:
        safe = text.replace("\\", "/").replace('"', "'")
        return "\n".join(textwrap.fill(line, 96) for line in safe.splitlines())

    return string.Template(Path(__file__).with_name("case.py.tmpl").read_text()).substitute(
        title=prose(title),
        origin=prose(origin),
        imports="\n".join(imports) + "\n",
        environment="\n".join([*setup, "", ""]) if setup else "",
        backward=case["backward"],
        onednn=case["onednn"],
        floor=max(_FLOORS.get(spec["dtype"], 1e-4) for spec in specs),
        inputs="\n".join(f"        {_make(spec, i, data)}," for i, spec in enumerate(specs)),
        names=", ".join(names.values()),
        body="\n".join(f"    {line}" for line in body),
        patience=math.ceil(patience),
        threads=case["threads"],
    )
