"""`run` spares a program most of the garbage collector's work, and the program cannot tell."""

import subprocess
import sys
from pathlib import Path

import pytest

RUN = [sys.executable, "-m", "torchmedic", "run", "--quiet", "--"]
# Its function puts the globals into a cycle, as any script's does.
PROLOGUE = """
import atexit, gc, os, sys, weakref, torch
def say(*words, write=os.write): write(1, " ".join(map(str, words)).encode() + b"\\n")
"""


@pytest.fixture(autouse=True)
def stand_in_for_torch(in_scratch_folder):
    """The real one takes seconds to import. This one gives the collector work too."""
    Path("torch").mkdir()
    Path("torch/__init__.py").write_text(
        "import gc, sys, types\n"
        "name = 'torchmedic.capture.inject.matching'\n"
        "sys.modules[name] = types.SimpleNamespace(watch_for=lambda options: None)\n"
        "was_collecting, kept = gc.isenabled(), [[] for _ in range(50_000)]\n"
    )


def python(script, before=()):
    Path("script.py").write_text(script)
    done = subprocess.run([*before, sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


def as_without_run(script):
    plain = python(script)
    assert python(script, RUN) == plain
    return plain


def is_exit_quick(script):
    spy = "import gc; freeze = gc.freeze; gc.freeze = lambda: (freeze(), print('frozen'))"
    return "frozen" in python(f"{script}\n{spy}", RUN)


def test_an_import_is_not_collected_and_the_exit_is_quick():
    assert python("import torch; print(torch.was_collecting)", RUN) == "False\n"
    assert is_exit_quick(PROLOGUE + "with open('log', 'w') as log: text = open('script.py')")


def test_the_exit_is_quick_with_the_real_torch_too():
    Path("torch").rename("unused")
    assert is_exit_quick("import torch; model = torch.nn.Linear(2, 2); model(torch.ones(2))")


@pytest.mark.parametrize(
    "holder",
    [
        "file = {}",
        "torch.file = {}",
        "garbage = [{}]; garbage.append(garbage); del garbage",
    ],
)
def test_a_file_that_is_left_open_holds_what_it_would(holder):
    opens = "def opened(): file = open('log', 'w'); file.write('kept'); return file\n"
    script, texts = PROLOGUE + opens + holder.format("opened()"), []
    for before in ((), RUN):
        python(script, before)
        texts.append(Path("log").read_text())
    assert texts[0] == texts[1]
    assert texts[1] == "kept" or "garbage" in holder  # Python itself may lose that one.


def test_an_archive_and_a_database_that_are_left_open_are_completed():
    python(PROLOGUE + "import gzip; file = gzip.open('a.gz', 'wb', 0); file.write(b'kept')", RUN)
    ours = Path("a.gz").read_bytes()
    python(PROLOGUE + "import gzip; file = gzip.open('a.gz', 'wb', 0); file.write(b'kept')")
    assert len(ours) == len(Path("a.gz").read_bytes())
    database = "import sqlite3; db = sqlite3.connect('db'); db.execute('pragma journal_mode=wal')"
    python(f"{PROLOGUE}{database}; db.execute('create table t(x)')", RUN)
    assert [path.name for path in Path().glob("db*")] == ["db"]


@pytest.mark.parametrize(
    "script",
    [
        "class Noisy:\n def __del__(self): say('ended', torch.__name__)\nthing = Noisy()",
        "def steps():\n try: yield\n finally: say('ended')\nwalk = steps(); next(walk)",
        "mine = []; atexit.register(lambda: say('ended', id(mine) in map(id, gc.get_objects())))",
        "class Thing: pass\nthing = Thing(); weakref.finalize(thing, say, 'ended')",
        *(
            "class Thing:\n def method(self): pass\n"
            "thing = Thing(); thing.cycle = thing\n"
            f"torch.watch = weakref.{watch}, lambda _, say=say: say('ended'))\n"
            "gc.collect(); del thing"
            for watch in ("ref(thing", "proxy(thing", "WeakMethod(thing.method")
        ),
    ],
)
def test_finalizers_atexit_and_weakref_callbacks_run_as_before(script):
    assert "ended" in as_without_run(PROLOGUE + script)


def test_an_extension_that_is_not_known_gets_the_whole_exit():
    extension = (
        "import importlib.machinery as m; video = sys.modules['video'] = type(sys)('video')"
        "\nvideo.__spec__ = m.ModuleSpec('video', None, origin='video.so')"
    )
    assert not is_exit_quick(PROLOGUE + extension)


@pytest.mark.parametrize(
    "setting",
    [
        "pass",
        "gc.disable()",
        "gc.set_threshold(123, 4, 5)",
        "gc.freeze()",
        "gc.callbacks.append(lambda *event: None)",
    ],
)
def test_the_programs_own_settings_stay(setting):
    as_without_run(
        f"import gc; mine = []; {setting}; import torch\n"
        "is_frozen = not any(each is mine for each in gc.get_objects())\n"
        "print(gc.isenabled(), gc.get_threshold(), is_frozen, len(gc.callbacks))"
    )


def test_another_thread_never_sees_a_pause():
    as_without_run(
        "import threading, time; ready = threading.Event()\n"
        "threading.Thread(target=lambda: (ready.set(), time.sleep(99)), daemon=True).start()\n"
        "ready.wait(); import torch; print(torch.was_collecting)"
    )


def test_an_import_that_fails_or_warns_does_so_as_before():
    Path("torch/old.py").write_text("import warnings; warnings.warn('old', DeprecationWarning, 2)")
    Path("torch/bad.py").write_text("raise KeyError")
    script = "import gc, torch.old\ntry: import torch.bad\nexcept KeyError: print(gc.isenabled())"
    assert "script.py:1: DeprecationWarning" in as_without_run(script)
