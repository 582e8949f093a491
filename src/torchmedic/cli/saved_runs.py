"""What `report` and `compare` say when a run file is valid and still makes no sense."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from torchmedic.core.errors import TorchmedicError

# What code raises on a missing entry, or on a value of the wrong type or size.
_BAD_VALUE = (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, StopIteration)


@contextmanager
def blaming_damage(*paths: Path) -> Iterator[None]:
    """Loading does not check a run's summary, samples and details, which differ between releases.

    So damage to those shows only when a report reads them.
    """
    try:
        yield
    except _BAD_VALUE as error:
        names = " or ".join(f"'{path}'" for path in dict.fromkeys(paths))
        cause = f"{type(error).__name__}: {error}".removesuffix(": ")
        raise TorchmedicError(
            f"run file {names} is damaged: a value is missing or impossible ({cause:.200})",
            "save it again with --json FILE; if nothing has changed it, --debug shows what failed",
        ) from error
