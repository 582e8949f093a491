"""The interpreter that runs the model, to compare two versions of torch.

Give current, an interpreter, or the folder of a virtual environment. It needs Python 3.11 or
later, torch, NumPy and whatever the model imports, but not torchmedic.
"""

import shutil
import sys
from pathlib import Path

from torchmedic.catalog.knobs import Knob
from torchmedic.core.errors import TorchmedicError
from torchmedic.records.run import Value


def find_interpreter(given: object, what: str) -> str:
    """Links stay as they are: following one would leave its virtual environment."""
    path = Path(str(given).strip()).expanduser()
    found = shutil.which(path / "bin" / "python" if path.is_dir() else path)
    if found is None:
        raise TorchmedicError(
            f"{what} {str(given)!r} is not a program or a virtual environment",
            "give an interpreter, such as .venv/bin/python",
        )
    return str(Path(found).absolute())


class Python(Knob):
    name = "python"
    choices = ("current",)
    forms = ("an interpreter's path",)
    process = True
    in_recipes = False
    order = 111

    def parse(self, value: object) -> Value:
        current = str(value).strip().lower() == "current"
        return sys.executable if current else find_interpreter(value, "python")


KNOB = Python()
