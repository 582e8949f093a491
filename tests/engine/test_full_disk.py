import resource
from pathlib import Path

NET = """
from torch import nn

def build():
    return nn.Conv2d(1, 16, 1)
"""


def test_a_temporary_folder_with_no_room_is_named_and_the_inputs_are_not_blamed(cli):
    """A limit on the size of files stands in for a full disk, which a test cannot make."""
    Path("net.py").write_text(NET)
    done = cli(
        *("check", "net.py:build", "--input", "1x1x128x128", "--threads", 1),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, 2**18)),
    )
    assert done.returncode == 2
    assert "the temporary folder" in done.stderr and "TMPDIR" in done.stderr
