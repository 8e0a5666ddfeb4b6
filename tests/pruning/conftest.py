import pytest


@pytest.fixture(autouse=True)
def quick_timing(monkeypatch):
    from qcompiler.job import verification
    from qcompiler.runtime.speed import latencies_ms

    monkeypatch.setattr(verification, "latencies_ms", lambda sessions, feeds, _: latencies_ms(sessions, feeds, 0))
