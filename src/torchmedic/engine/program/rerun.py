"""`--rerun`: the whole command, timed without its recipe and under `torchmedic run`."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchmedic.core.errors import CommandFailed, TorchmedicError
from torchmedic.core.units import format_duration
from torchmedic.engine.program import printed
from torchmedic.engine.program.running import record
from torchmedic.engine.session import Session
from torchmedic.records import stats
from torchmedic.records.recording import Recording

# Two pairs give an interval too wide to say anything. A short command gets more than three.
_FEWEST_PAIRS, _MOST_PAIRS = 3, 6
_TARGET_SECONDS = 120
_SIDES = {"before": "as it is", "after": "under the recipe"}
# What `torchmedic run` says on the command's stderr.
_OUR_MESSAGE = re.compile(r"(?:^|UserWarning: )torchmedic: (.+)")
_SHOWN_ERROR_LINES = 20


@dataclass
class _Side:
    seconds: list[float] = field(default_factory=list)
    outputs: list[Path] = field(default_factory=list)


class _DoesNotCount(Exception):
    pass


def _launcher(recipe: Path) -> list[str]:
    """The command that the report gives, so that its own start counts too. It only warns."""
    return [sys.executable, "-P", "-m", "torchmedic", "run", "--quiet", str(recipe.resolve()), "--"]


def launch_seconds(recipe: Path) -> float:
    """What `torchmedic run` takes before it starts a command, timed on one that does nothing."""
    start, nowhere = time.monotonic(), subprocess.DEVNULL
    subprocess.run([*_launcher(recipe), "true"], stdin=nowhere, stdout=nowhere, stderr=nowhere)
    return time.monotonic() - start


class Rerun:
    """Made before the command's first run, to note where its input begins."""

    def __init__(self, session: Session, words: Sequence[str]) -> None:
        self.session, self.words = session, words
        self.sides = {name: _Side() for name in _SIDES}
        self.messages: list[str] = []
        # Input from a file can be read again. Input from a pipe or a terminal cannot.
        self.input_start: int | None = None
        with suppress(OSError):
            self.input_start = os.lseek(0, 0, os.SEEK_CUR)

    def measure(
        self, recording: Recording, recipe: Path, wanted: bool | None
    ) -> dict[str, Any] | None:
        """What `summary["program"]["rerun"]` holds. With `wanted` None, the user is asked."""
        if wanted is False:
            return None
        if recording.stopped:
            return {"problem": "its recording was stopped before it ended"} if wanted else None
        pairs = int(_TARGET_SECONDS / (2 * recording.seconds))
        pairs = min(_MOST_PAIRS, max(_FEWEST_PAIRS, pairs))
        times = f"{recording.name} {2 * pairs} more times"
        duration = format_duration(2 * pairs * recording.seconds)
        question = (
            f"The recipe is written. To time the whole program, run {times}, with all its side "
            f"effects? That takes about {duration}."
        )
        if not (wanted or self.session.progress.confirm(question)):
            return None
        self.session.progress.announce(f"running {times}, for about {duration}")
        commands = {"before": list(self.words), "after": [*_launcher(recipe), *self.words]}
        return self._run_pairs(commands, recording, pairs)

    def _run_pairs(
        self, commands: dict[str, list[str]], recording: Recording, pairs: int
    ) -> dict[str, Any]:
        """It ends at the first run that does not count, since each has side effects."""
        problem = None
        try:
            for pair in range(pairs):
                # The order alternates, so that a machine that drifts favours neither side.
                for side in ("before", "after") if pair % 2 else ("after", "before"):
                    self._run_once(side, commands[side], recording, 2 * pairs)
        except _DoesNotCount as error:
            problem = str(error)
        before, after = self.sides["before"], self.sides["after"]
        times = list(zip(before.seconds, after.seconds, strict=False))
        found: dict[str, Any] = {"pairs": times, "problem": problem, "messages": self.messages}
        if times:
            timing = stats.compare("before", "after", times, launches=len(times))
            found |= {key: getattr(timing, key) for key in ("speedup", "low", "high", "verdict")}
            found["output"] = printed.compare(before.outputs, after.outputs)
        return found

    def _run_once(self, side: str, words: list[str], recording: Recording, total: int) -> None:
        number = 1 + sum(len(each.seconds) for each in self.sides.values())
        name = f"run {number} of {total}, {_SIDES[side]}"
        output, errors = (self.session.folder / f"rerun-{number}.{end}" for end in ("out", "err"))
        self.session.progress.announce(name)
        if self.input_start is not None:
            os.lseek(0, self.input_start, os.SEEK_SET)
        try:
            with output.open("wb") as stdout, errors.open("wb") as stderr:
                again = record(self.session, words, like=recording, stdout=stdout, stderr=stderr)
        except CommandFailed as error:
            for line in _lines(errors)[-_SHOWN_ERROR_LINES:]:
                self.session.progress.announce(line)
            raise _DoesNotCount(f"{name}, failed with exit status {error.exit_status}") from None
        except TorchmedicError:
            raise _DoesNotCount(f"{name}, ended before it called a model") from None
        for line in _lines(errors):
            if (ours := _OUR_MESSAGE.search(line)) and ours[1] not in self.messages:
                self.messages.append(ours[1])
        if again.stopped:
            raise _DoesNotCount(f"{name}, was stopped")
        if again.signature() != recording.signature():
            raise _DoesNotCount(f"{name}, {_other_calls(recording, again)}")
        self.sides[side].seconds.append(again.seconds)
        self.sides[side].outputs.append(output)


def _lines(path: Path) -> list[str]:
    return path.read_text("utf-8", errors="replace").splitlines()


def _other_calls(recorded: Recording, again: Recording) -> str:
    first, now = recorded.signature().total(), again.signature().total()
    if first != now:
        return f"made other model calls than the recording: {now} in place of {first}"
    return "called its models with other shapes than in the recording"
