"""`torchmedic run` starts what works alone, whatever surrounds it, and refuses bad flags."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import served
from served import Net, write_recipe

import torchmedic
from torchmedic.catalog.recipe import load_recipe
from torchmedic.records.run_options import RunOptions

PYTHON = sys.executable
TORCHMEDIC = [PYTHON, "-m", "torchmedic"]
# It fails unless a model gives its answer and the recipe's table was matched.
CALLS_A_MODEL = """
import torchmedic
from served import Net, image
model = Net().eval()
for _ in range(3):
    model.encode(image())
torchmedic.stats(model)
print("answered")
"""
SHOWS_ENVIRONMENT = [PYTHON, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]


@pytest.fixture(autouse=True)
def recipe(in_scratch_folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(served.__file__).parent))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    Path("model.py").write_text(CALLS_A_MODEL)
    return write_recipe(Path("recipe.toml"), Net())


def run(*words, before=TORCHMEDIC, **variables):
    command, environment = [*before, "run", *words], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)


def assert_answered(done):
    assert (done.returncode, done.stdout, done.stderr) == (0, "answered\n", "")


def torchmedic_after(code):
    return [PYTHON, "-c", f"{code}\nfrom torchmedic.cli.main import main\nmain()"]


def test_the_program_starts_with_no_writable_temporary_folder():
    nowhere = "import torchmedic.commands.run as run; run._TEMPORARY_FOLDERS = ['missing']"
    words = ["recipe.toml", "--quiet", "--", PYTHON, "model.py"]
    done = run(*words, before=torchmedic_after(nowhere), TMPDIR="missing")
    assert (done.returncode, done.stdout) == (0, "answered\n")
    [warning] = done.stderr.splitlines()
    assert "no temporary folder is writable" in warning


@pytest.mark.skipif(sys.platform != "linux", reason="subreapers are Linux's")
def test_a_program_that_adopts_orphans_as_pid_1_does_has_no_child_of_ours():
    subreaper = "import ctypes; assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0"
    waits = "import os\ntry: os.wait()\nexcept ChildProcessError: print('no child')"
    done = run("recipe.toml", "--", PYTHON, "-c", waits, before=torchmedic_after(subreaper))
    assert done.stdout == "no child\n" and done.stderr.count("matched nothing") == 1


def test_the_users_modules_may_have_any_standard_name_that_torch_leaves_free(monkeypatch):
    lists = "import served, sys; print(*sys.modules)"
    taken = subprocess.check_output([PYTHON, "-c", lists], text=True).split()
    free = {name for name in sys.stdlib_module_names - set(taken) if find_spec(name)}
    assert "html" in free
    Path("app").mkdir()
    for name in free:
        Path(f"app/{name}.py").write_text(
            "import sys; sys.mine = [*getattr(sys, 'mine', []), __name__]"
        )
    script = "import sys, tomllib\n" + CALLS_A_MODEL + "import html\nprint(*sys.mine)"
    Path("app/main.py").write_text(script)
    plain = script.replace("torchmedic.stats(model)", "")
    Path("app/plain.py").write_text(plain)
    expected = subprocess.check_output([PYTHON, "app/plain.py"], text=True)
    assert expected.endswith(" html\n")
    # torchmedic's own process has them on its path as well.
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(["app", os.environ["PYTHONPATH"]]))
    script = [PYTHON, "-c", "from torchmedic.cli.main import main; main()"]
    done = run("recipe.toml", "--quiet", "--", PYTHON, "app/main.py", before=script)
    assert (done.stdout, done.stderr) == (expected, "")


def test_a_python_without_torch_imports_nothing_but_a_few_files_of_ours():
    lists = [PYTHON, "-c", "import sys; print(*sys.modules)"]
    added = set(run("--", *lists).stdout.split()) - set(
        subprocess.check_output(lists, text=True).split()
    )
    others = {name for name in added if "torchmedic" not in name}
    assert "torchmedic.capture.inject" in added
    assert others <= {"sitecustomize", *sys.builtin_module_names}


def test_a_plain_run_imports_no_parser_and_a_program_reads_no_recipe():
    done = run("--quiet", "--", "true", PYTHONPROFILEIMPORTTIME="1")
    assert "torchmedic.commands.launch" in done.stderr and "typer" not in done.stderr
    script = f"import os; os.remove('recipe.toml'){CALLS_A_MODEL}"
    script += "import sys; assert not {'bs4', 'pydantic', 'typer', 'rich'} & set(sys.modules)"
    assert_answered(run("recipe.toml", "--quiet", "--", PYTHON, "-c", script))


def test_a_launchers_own_sitecustomize_does_not_keep_torchmedic_out():
    Path("agent").mkdir()
    Path("agent/sitecustomize.py").write_text("open('agent-ran', 'w').close()")
    launcher = f'PYTHONPATH=agent:$PYTHONPATH exec "{PYTHON}" model.py'
    assert_answered(run("recipe.toml", "--quiet", "--", "sh", "-c", launcher))
    assert Path("agent-ran").exists()


def test_a_launcher_that_replaces_the_path_is_named_and_the_model_is_not_blamed():
    done = run("recipe.toml", "--", "env", "PYTHONPATH=.", PYTHON, "-c", "pass")
    assert "a new PYTHONPATH" in done.stderr and "Net" not in done.stderr


@pytest.mark.parametrize(
    "fault",
    [
        "sys.modules['torchmedic.capture.inject.matching'] = None",
        "sys.modules['torchmedic.core.matches'] = None",
        "import torchmedic.records.run_options as file; file.RunOptions.decode = None",
    ],
)
def test_a_fault_as_torchmedic_starts_leaves_the_program_running_with_one_warning(fault, tmp_path):
    script = f"import sys; {fault}\nfrom served import *\nNet().encode(image()); print('answered')"
    words = [] if "matches" in fault else ["recipe.toml"]
    done = run(*words, "--", PYTHON, "-W", "error::UserWarning", "-c", script)
    assert (done.returncode, done.stdout) == (0, "answered\n")
    [warning] = done.stderr.splitlines()
    assert warning.startswith("torchmedic: cannot start") and "runs as written" in warning


def test_a_damaged_install_leaves_the_program_running_with_one_warning():
    package = Path(torchmedic.__file__).parent
    shutil.copytree(package / "capture", "broken/torchmedic/capture")
    Path("broken/torchmedic/__init__.py").write_text("def")
    done = run("--", "sh", "-c", f'PYTHONPATH=$PYTHONPATH:broken "{PYTHON}" -c "print(7)"')
    [warning] = done.stderr.splitlines()
    assert done.stdout == "7\n" and "does not load" in warning


@pytest.mark.parametrize("words", [[], ["missing.toml", "--quantize", "int8"]])
def test_switched_off_the_command_runs_untouched(words, monkeypatch):
    monkeypatch.setenv("TORCHMEDIC", "off")
    plain = subprocess.check_output(SHOWS_ENVIRONMENT, text=True, env=os.environ)
    done = run(*words, "--", *SHOWS_ENVIRONMENT)
    assert (json.loads(done.stdout), done.stderr) == (json.loads(plain), "")


def test_one_child_can_be_switched_off():
    script = "import sys, torch; print('torchmedic.capture.inject.matching' in sys.modules)"
    assert run("--", "env", "TORCHMEDIC=off", PYTHON, "-c", script).stdout == "False\n"


def test_the_heaps_default_yields_to_the_user_and_to_a_released_recipe():
    def tunables(*words, **variables):
        done = run(*words, "--", *SHOWS_ENVIRONMENT, **variables)
        return json.loads(done.stdout).get("GLIBC_TUNABLES")

    assert tunables() == tunables("--quantize", "int8") == "glibc.malloc.tcache_count=2"
    assert tunables(GLIBC_TUNABLES="glibc.malloc.arena_max=2") == "glibc.malloc.arena_max=2"
    Path("released.toml").write_text("format = 2\n")
    assert tunables("released.toml") is None


def test_the_program_gets_what_was_asked_for(recipe):
    def options(*words):
        done = run(*words, "--", *SHOWS_ENVIRONMENT)
        return RunOptions.decode(json.loads(done.stdout)["TORCHMEDIC_TASK_inject"])

    assert options() == RunOptions()
    assert options("--verbose") == RunOptions(verbosity="verbose")
    flags = ["--quantize", "INT8", "--metric", "model.py:score", "--min-score", "2", "--quiet"]
    metric = f"{Path('model.py').resolve()}:score"
    expected = RunOptions(load_recipe(recipe), recipe.resolve(), "int8", metric, 2, "quiet")
    assert options("recipe.toml", *flags) == expected


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "your own command after --"),
        ("--", "your own command after --"),
        ("recipe.toml ./serve.sh", "your own command after --"),
        ("--quiet python a.py", "write: torchmedic run --quiet -- python a.py"),
        ("--quiet --verbose -- true", "contradict"),
        ("--quantize int9 -- true", "choose from"),
        ("--metric cosine --min-score 0.9 -- true", "there is no --quantize"),
        ("--quantize int8 --metric cosine -- true", "needs a --min-score"),
        ("--quantize int8 --min-score 0.9 -- true", "needs a --metric"),
        ("--quantize int8 --metric rank --min-score 0.9 -- true", "did you mean 'ranking'"),
        ("--quantize int8 --metric cosine --min-score 99 -- true", "out of range"),
        ("missing.toml -- true", "does not exist"),
        ("-- no-such-program", "cannot run 'no-such-program'"),
    ],
)
def test_a_bad_command_line_is_explained(words, message):
    done = run(*words.split())
    assert (done.returncode, done.stdout) == (2, "") and message in done.stderr
