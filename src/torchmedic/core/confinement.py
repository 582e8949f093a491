"""Has Linux keep a process from changing anything outside one folder.

Landlock guards the files, and seccomp the rest. Neither needs privileges, and both pass to new
threads and children. This stops a program's ordinary side effects, and is no sandbox for hostile
code.
"""

import ctypes
import errno
import functools
import os
import platform
import struct
import sys
import threading
from contextlib import suppress
from pathlib import Path

# Set for the workers that run a recorded program's code, to the folder that they may write to.
SCRATCH_VARIABLE = "TORCHMEDIC_SCRATCH"
# Set for the recorder and for those workers where the kernel cannot confine them.
UNCONFINED_VARIABLE = "TORCHMEDIC_UNCONFINED"
# Where libraries build or cache what they need in order to run.
_CACHE_VARIABLES = (
    *("TORCHINDUCTOR_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "TRITON_CACHE_DIR"),
    *("NUMBA_CACHE_DIR", "MPLCONFIGDIR"),
)

# From linux/landlock.h. The system calls have these numbers on every CPU.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_GET_VERSION = _PATH_BENEATH = 1
_WRITE_FILE, _MAKE_AND_REMOVE, _REFER, _TRUNCATE = 1 << 1, 0x1FF0, 1 << 13, 1 << 14
_SCOPE_SIGNAL = 1 << 1
# The version of Landlock that brought each.
_REFER_SINCE, _TRUNCATE_SINCE, _SCOPE_SINCE = 2, 3, 6
# The second resets the process's peak memory.
_WRITABLE_FILES = (os.devnull, "/proc/self/clear_refs")

# From linux/prctl.h, linux/seccomp.h and linux/filter.h.
_SECCOMP = {"x86_64": 317, "aarch64": 277}
_SET_NO_NEW_PRIVS, _SET_FILTER = 38, 1
# Without it, older kernels turn on guards against speculation, which would change the timings.
_SPEC_ALLOW = 4
_LOAD, _JUMP_IF_EQUAL, _RETURN = 0x20, 0x15, 0x06
_ALLOW, _GIVE_ERRNO = 0x7FFF0000, 0x50000
# By CPU: socket, connect, bind, truncate, shmat, msgsnd, semop, mq_open, io_uring_setup and utime.
_REFUSED = {
    "x86_64": (41, 42, 49, 76, 30, 69, 65, 240, 425, 132, 235, 261, 280),
    "aarch64": (198, 203, 200, 45, 196, 189, 193, 180, 425, 88),
}
# Every form of chmod, chown, setxattr and removexattr, which Landlock does not cover. They
# succeed and do nothing, since a linker or a copy makes them within the folder too.
_IGNORED = {
    "x86_64": (*range(90, 95), 188, 189, 190, 197, 198, 199, 260, 268),
    "aarch64": (5, 6, 7, 14, 15, 16, 52, 53, 54, 55),
}
_IGNORED_ON_EVERY_CPU = (452, 463, 466)


def unconfined_environment() -> dict[str, str]:
    return {} if can_confine() else {UNCONFINED_VARIABLE: "1"}


def scratch_environment(folder: Path) -> dict[str, str]:
    """The variables of a worker that is to be confined to `folder`."""
    caches = {name: str(folder / name.lower()) for name in _CACHE_VARIABLES}
    offline = {
        "HF_HUB_OFFLINE": "1",
        "PYTHONDONTWRITEBYTECODE": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # Its pool of processes would write to /dev/shm.
    }
    scratch = {SCRATCH_VARIABLE: str(folder), "TMPDIR": str(folder)}
    return caches | offline | scratch | unconfined_environment()


@functools.cache
def can_confine() -> bool:
    """Found by trying, on a thread that then ends: a container may refuse any one of the steps."""
    worked = threading.Event()

    def attempt() -> None:
        try:
            confine("/proc/self")
        except OSError:
            return
        worked.set()

    if sys.platform == "linux" and platform.machine() in _REFUSED and sys.maxsize > 2**32:
        thread = threading.Thread(target=attempt)
        thread.start()
        thread.join()
    return worked.is_set()


def confine(folder: str) -> None:
    """For good. It holds for the calling thread, so the process should have no other yet."""
    _libc("prctl", _SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    _restrict_files(folder)
    _restrict_system_calls()


def _libc(function: str, *arguments: int | bytes | None) -> int:
    words = [ctypes.c_long(each) if isinstance(each, int) else each for each in arguments]
    result: int = getattr(ctypes.CDLL(None, use_errno=True), function)(*words)
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _restrict_files(folder: str) -> None:
    version = _libc("syscall", _CREATE_RULESET, None, 0, _GET_VERSION)
    of_files = _WRITE_FILE | (_TRUNCATE if version >= _TRUNCATE_SINCE else 0)
    of_folders = of_files | _MAKE_AND_REMOVE | (_REFER if version >= _REFER_SINCE else 0)
    handled = struct.pack("QQQ", of_folders, 0, _SCOPE_SIGNAL if version >= _SCOPE_SINCE else 0)
    ruleset = _libc("syscall", _CREATE_RULESET, handled, len(handled), 0)
    files = {path: of_files for path in _WRITABLE_FILES if Path(path).exists()}
    for path, rights in (files | {folder: of_folders}).items():
        # It stays open: /proc may otherwise make a new file, for which the rule does not hold.
        rule = struct.pack("=Qi", rights, os.open(path, os.O_PATH))
        _libc("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
    _libc("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _restrict_system_calls() -> None:
    errors = dict.fromkeys(_REFUSED[platform.machine()], errno.EACCES)
    errors |= dict.fromkeys(_IGNORED[platform.machine()] + _IGNORED_ON_EVERY_CPU, 0)
    # Each step is an operation, how many steps to skip if true and if false, and an operand.
    steps = [(_LOAD, 0, 0, 0)]
    for number, error in errors.items():
        steps += [(_JUMP_IF_EQUAL, 0, 1, number), (_RETURN, 0, 0, _GIVE_ERRNO | error)]
    steps.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    _libc("syscall", _SECCOMP[platform.machine()], _SET_FILTER, _SPEC_ALLOW, program)


def open_write_count() -> int | None:
    """The file in which the kernel counts this thread's writes, if it has one."""
    with suppress(OSError):
        return os.open("/proc/thread-self/io", os.O_RDONLY)
    return None


def count_writes(counter: int | None) -> int:
    if counter is not None:
        with suppress(OSError, IndexError):
            return int(os.pread(counter, 256, 0).partition(b"syscw:")[2].split()[0])
    return 0


@functools.cache
def can_count_writes() -> bool:
    """Some sandboxes have the file, and leave it at zero."""
    counter = open_write_count()
    Path(os.devnull).write_bytes(b"0")
    return count_writes(counter) > 0
