"""On a real Dask cluster on loopback."""

import logging
import os
import signal
import socket
import threading
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import tasks

import torchmedic
from torchmedic.catalog.recipe import load_recipe
from torchmedic.commands import doctor_cluster as doctor
from torchmedic.core.errors import TorchmedicError
from torchmedic.engine.cluster import connection, dispatch
from torchmedic.engine.cluster import tasks as cluster_tasks
from torchmedic.engine.cluster.dispatch import Task, open_cluster
from torchmedic.engine.cluster.uploads import portable
from torchmedic.engine.session import Session
from torchmedic.engine.settings import parse_settings
from torchmedic.report.assemble import view_of
from torchmedic.workloads.workload import Workload

distributed = pytest.importorskip("distributed")
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
DASKS_OWN = ("MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS", "MKL_NUM_THREADS")


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    """Two workers under nannies. Nannies change this process's environment."""
    before = dict(os.environ)
    folders = [Path(__file__).parents[2], Path(torchmedic.__file__).parents[1]]
    os.environ["PYTHONPATH"] = os.pathsep.join(map(str, folders))
    for name in DASKS_OWN:
        os.environ.pop(name, None)
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            worker_dashboard_address="127.0.0.1:0",
            local_directory=str(tmp_path_factory.mktemp("dask")),
            silence_logs=logging.CRITICAL,
            **LOOPBACK,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture
def two_hosts(client, monkeypatch):
    client.wait_for_workers(2)
    client.run(tasks.pose_as, {0: "Old CPU", 1: "New CPU (avx2)"})
    monkeypatch.setattr(connection, "identify", tasks.posed)


def spread(address, works, workloads=()):
    settings = parse_settings(cluster=address)
    with Session("bench", settings) as session, open_cluster(session, workloads) as cluster:
        outcomes = dict(cluster.run([Task(f"task {n}", work) for n, work in enumerate(works)]))
    return session.run, [outcomes[index] for index in range(len(works))]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_host_runs_one_task_at_a_time_without_dasks_settings(client, tmp_path):
    for process in [psutil.Process(), *map(psutil.Process, client.run(os.getpid).values())]:
        assert {c.laddr.ip for c in process.net_connections()} == {"127.0.0.1"}
    assert all(client.run(os.getenv, "MALLOC_TRIM_THRESHOLD_").values())
    run, outcomes = spread(client.scheduler.address, [partial(tasks.alone, tmp_path / "m")] * 2)
    assert not run.notes and not outcomes[0].value.keys() & set(DASKS_OWN)
    assert len({result.id for result in run.results}) == 2
    assert {result.host for result in run.results} == set(run.summary["hosts"]) == {os.uname()[1]}


def test_tasks_that_reach_one_machine_together_still_take_turns(client, two_hosts, tmp_path):
    run, _ = spread(client.scheduler.address, [partial(tasks.alone, tmp_path / "m")] * 2)
    assert len(run.results) == 2 and not run.notes


def test_the_target_its_imports_and_the_data_travel_and_other_files_stay(client, tmp_path):
    sources = {"net.py": "import parts.conv", "unused.py": "", "parts/__init__.py": ""}
    sources |= {"parts/conv.py": "from . import norm", "parts/norm.py": "", "x.npy": "tensors"}
    (tmp_path / "my model/parts").mkdir(parents=True)
    for name, text in sources.items():
        (tmp_path / "my model" / name).write_text(text)
    workload = Workload(f"{tmp_path}/my model/net.py:build", data="my model/x.npy")
    _, [outcome] = spread(
        client.scheduler.address, [partial(tasks.read, portable(workload))], [workload]
    )
    assert outcome.value == ({"net.py", "__init__.py", "conv.py", "norm.py", "x.npy"}, "tensors")


def test_the_doctor_writes_a_recipe_for_each_kind_of_cpu(client, two_hosts, monkeypatch):
    monkeypatch.setattr(doctor, "_tune", tasks.fake_doctor)
    run = torchmedic.doctor("demo", cluster=client.scheduler.address)
    for name in ("torchmedic.new.toml", "torchmedic.old.toml"):
        assert load_recipe(Path(name)).variant.knobs == {"graph": "on"}
    table = view_of(run).blocks[0]
    assert table.columns == ["", "New CPU (avx2)", "Old CPU"]
    assert ["speed-up", *["2.00x (2.00 to 2.00)"] * 2] in table.rows


def test_each_host_sweeps_its_own_seeds_and_sends_its_scripts_back(client, two_hosts, monkeypatch):
    monkeypatch.setattr(cluster_tasks, "_sweep", tasks.fake_sweep)
    run = torchmedic.check("conv2d", sweep=True, repro="out", cluster=client.scheduler.address)
    scripts = {Path(finding.evidence["repro"]).read_text() for finding in run.findings}
    assert scripts == {"0", "500000000"} and len(list(Path("out").iterdir())) == 2
    assert all(finding.message.startswith(f"on {os.uname()[1]}, ") for finding in run.findings)


def test_what_a_cluster_cannot_do_is_refused():
    with pytest.raises(TorchmedicError, match="only a --sweep"):
        torchmedic.check("demo", cluster="local")
    with pytest.raises(TorchmedicError, match="--trace does not work"):
        torchmedic.doctor("demo", cluster="local", trace="t.json")


def test_bench_keeps_each_comparison_on_one_host_and_the_cases_in_order(
    client, two_hosts, monkeypatch
):
    monkeypatch.setattr(cluster_tasks, "try_case", tasks.fake_case)
    inputs = ["1x3x8x8", "1x3x9x9", "1x3x7x7"]
    run = torchmedic.bench("conv2d", inputs, quick=True, cluster=client.scheduler.address)
    results = [result for result in run.results if result.stage == "bench"]
    assert [result.details["case"] for result in results[::2]] == inputs
    assert len({result.host for result in results}) == 2
    assert [comparison.speedup for comparison in run.comparisons] == [pytest.approx(2)] * 3
    for comparison in run.comparisons:
        sides = run.result(comparison.baseline), run.result(comparison.candidate)
        assert len({(side.host, side.details["case"]) for side in sides}) == 1


def test_cpus_of_one_name_get_recipes_of_different_names():
    cpus = ["Intel(R) Xeon(R) CPU @ 2.20GHz (avx2)", "Intel(R) Xeon(R) CPU (avx2, avx512f)"]
    assert [path.name for path in doctor.recipe_paths(Path("r.toml"), cpus)] == [
        "r.intel-xeon-avx2.toml",
        "r.intel-xeon-avx2-avx512f.toml",
    ]


def test_a_tasks_error_comes_back_and_one_that_always_dies_is_given_up(client):
    _, [outcome] = spread(client.scheduler.address, [tasks.refuse])
    assert str(outcome.failure()) == f"on {os.uname()[1]}: it cannot run\nhint: mend it"
    with pytest.raises(TorchmedicError, match=r"lost 3 times.*status 3"):
        spread(client.scheduler.address, [tasks.die])


def test_a_worker_that_left_before_it_got_the_files_is_passed_over(client):
    with Session("bench", parse_settings()) as session:
        no_worker = client.scheduler.address
        assert not dispatch.Cluster(session, client, {})._send_files(no_worker)


def test_an_interrupt_ends_the_task_on_its_host(client, tmp_path, monkeypatch):
    def pause(self):
        until((tmp_path / "m").exists)
        raise KeyboardInterrupt

    monkeypatch.setattr(dispatch.Cluster, "_pause", pause)
    with pytest.raises(KeyboardInterrupt):
        spread(client.scheduler.address, [partial(tasks.hang_once, tmp_path / "m")])
    until(lambda: ended(int((tmp_path / "m").read_text().split()[0])))


def test_a_killed_workers_task_ends_and_runs_again(client, tmp_path):
    marker, ours = tmp_path / "m", set(client.run(os.getpid).values())

    def kill():
        until(marker.exists)
        [worker] = ours & {int(marker.read_text().split()[1])}
        os.kill(worker, signal.SIGKILL)

    (killer := threading.Thread(target=kill)).start()
    run, [outcome] = spread(client.scheduler.address, [partial(tasks.hang_once, marker)])
    killer.join()
    assert (outcome.value, len(run.results)) == ("done", 1)
    assert "task 0 was lost" in run.notes[0]
    assert ended(int(marker.read_text().split()[0]))


def test_a_local_cluster_listens_only_on_loopback_and_leaves_the_environment_alone(monkeypatch):
    def listening():
        return {c.laddr for c in psutil.Process().net_connections() if c.status == "LISTEN"}

    for name in DASKS_OWN:
        monkeypatch.delenv(name, raising=False)
    environment, before = dict(os.environ), listening()
    with connection.connect("local") as client:
        assert len(connection.Hosts(client).now()) == 1
        assert {address.ip for address in listening() - before} == {"127.0.0.1"}
        assert dict(os.environ) == environment


def test_a_cluster_that_cannot_serve_is_named(monkeypatch):
    monkeypatch.setattr(dispatch, "VACANT_SECONDS", 0)
    with distributed.LocalCluster(n_workers=0, **LOOPBACK) as empty:
        address = empty.scheduler_address
        with pytest.raises(TorchmedicError, match="has had no worker"):
            spread(address, [tasks.die])
    monkeypatch.setattr(connection, "CONNECT_SECONDS", 1)
    with socket.socket() as deaf, pytest.raises(TorchmedicError, match="cannot be reached"):
        deaf.bind(("127.0.0.1", 0))
        spread(f"tcp://127.0.0.1:{deaf.getsockname()[1]}", [tasks.die])
    with pytest.raises(TorchmedicError, match="not the address of a Dask scheduler"):
        parse_settings(cluster="locall")
