import pytest

from cnnctl.backends import quotas
from cnnctl.backends.host import usable_cores
from cnnctl.backends.reference import ReferenceBackend

SCHEDULER_V2 = {
    "memberships": "0::/job/step\n",
    "job/memory.max": "9000\n",
    "job/memory.stat": "anon 2000\nfile 6000\n",
    "job/cpu.max": "50000 100000\n",
    "job/step/memory.max": "max\n",
    "job/step/cpu.max": "max 100000\n",
}
CONTAINER_V1 = {  # which sees its own group at the mount point
    "memberships": "4:memory:/docker/1f\n2:cpu,cpuacct:/docker/1f\n1:name=systemd:/\n",
    "memory/memory.limit_in_bytes": "9000\n",
    "memory/memory.stat": "cache 6000\nrss 500\ntotal_rss 2000\n",
    "cpu,cpuacct/cpu.cfs_quota_us": "50000\n",
    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
}
UNLIMITED_V1 = {
    "memberships": "1:cpu:/\n",
    "cpu/cpu.cfs_quota_us": "-1\n",
    "cpu/cpu.cfs_period_us": "100000\n",
}


@pytest.fixture
def system(request, tmp_path, monkeypatch):
    for name, text in request.param.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(quotas, "MEMBERSHIPS", tmp_path / "memberships")
    monkeypatch.setattr(quotas, "MOUNT", tmp_path)


@pytest.mark.parametrize("system", [SCHEDULER_V2, CONTAINER_V1], indirect=True)
def test_a_share_of_a_machine_is_all_that_a_job_counts_on(system):
    assert (usable_cores(), ReferenceBackend().free_bytes()) == (1, 7000)


@pytest.mark.parametrize("system", [{}, UNLIMITED_V1], indirect=True)
def test_without_quotas_nothing_is_limited(system):
    assert quotas.core_quota() == quotas.memory_left() == float("inf")
