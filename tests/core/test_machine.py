from pathlib import Path

import pytest

from torchmedic.core.machine import cpu_quota


@pytest.mark.parametrize("listed", ["cpu,cpuacct", "cpuacct,cpu"])
@pytest.mark.parametrize("mounted", ["cpu,cpuacct", "cpu"])
def test_a_version_1_quota_is_found_however_its_controllers_are_listed(listed, mounted):
    folder = Path("cgroup", mounted)
    folder.mkdir(parents=True)
    (folder / "cpu.cfs_quota_us").write_text("150000\n")
    (folder / "cpu.cfs_period_us").write_text("100000\n")
    Path("membership").write_text(f"5:cpuset:/docker/1f\n4:{listed}:/docker/1f\n")
    assert cpu_quota(Path("cgroup"), Path("membership")) == 1.5
