import pytest

from backchat.pipeline.scheduling.free_cores import CpuTime, FreeCores, read_cpu_time


@pytest.mark.parametrize(
    ("cores", "load", "free"), [(2, 0.1, 2), (2, 0.7, 1), (2, 2, 1), (16, 6, 10), (2, -0.8, 2)]
)
def test_the_cores_that_others_use_are_not_counted(cores, load, free):
    now = others = 0.0
    meter = FreeCores(lambda: CpuTime(now, others, cores), lambda: now)
    now, others = 0.01, 0.02
    assert meter.count() == cores  # too short a time to tell
    now, others = 1.0, load
    assert meter.count() == free
    now = 2.0
    assert meter.count() == cores


def test_the_totals_are_for_the_cores_that_the_process_may_use(monkeypatch):
    monkeypatch.setattr("psutil.Process.cpu_affinity", lambda _: [0], raising=False)
    assert read_cpu_time().cores == 1
