"""What a confined process can and cannot do, on files and a server of the test's own."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from torchmedic.core.confinement import can_confine

ATTEMPTS = """
import json, os, socket, sqlite3, subprocess, sys, threading
from pathlib import Path
from torchmedic.core.confinement import confine

confine("scratch")
kept, own = Path("kept.txt"), Path("scratch/own.txt")

def in_a_thread():
    thread = threading.Thread(target=kept.write_text, args=("lost",))
    thread.start()
    thread.join()

attempts = {
    "write": lambda: kept.write_text("lost"),
    "append": lambda: kept.open("a"),
    "truncate": lambda: os.truncate(kept, 0),
    "remove": kept.unlink,
    "move": lambda: kept.rename(own),
    "create": Path("new.txt").touch,
    "mkdir": Path("new").mkdir,
    "link": lambda: Path("link").symlink_to(kept),
    "database": lambda: sqlite3.connect("new.db").execute("create table t(x)"),
    "child": lambda: subprocess.run("echo lost > kept.txt", shell=True, check=True),
    "connect": lambda: socket.create_connection(("127.0.0.1", int(sys.argv[1]))),
    "thread": in_a_thread,
    "chmod": lambda: kept.chmod(0),
    "utime": lambda: os.utime(kept, (0, 0)),
    "read": kept.read_text,
    "scratch": own.touch,
    "peak": lambda: Path("/proc/self/clear_refs").write_text("5"),
}
refused = []
for name, attempt in attempts.items():
    try:
        attempt()
    except Exception:
        refused.append(name)
print(json.dumps(refused))
"""


@pytest.mark.skipif(not can_confine(), reason="needs Landlock and seccomp")
def test_a_confined_process_changes_nothing_outside_its_folder():
    kept = Path("kept.txt")
    kept.write_text("the user's")
    Path("scratch").mkdir()
    before = kept.stat()
    with socket.create_server(("127.0.0.1", 0)) as server:
        words = [sys.executable, "-c", ATTEMPTS, str(server.getsockname()[1])]
        done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert json.loads(done.stdout) == [
        *("write", "append", "truncate", "remove", "move", "create", "mkdir", "link"),
        *("database", "child", "connect", "utime"),
    ]
    assert sorted(map(str, Path().rglob("*"))) == ["kept.txt", "scratch", "scratch/own.txt"]
    assert kept.read_text() == "the user's"
    assert (kept.stat().st_mode, kept.stat().st_mtime) == (before.st_mode, before.st_mtime)


def test_finding_out_whether_the_kernel_can_confine_leaves_this_process_free():
    can_confine.__wrapped__()
    Path("free.txt").write_text("written")
    socket.create_server(("127.0.0.1", 0)).close()
