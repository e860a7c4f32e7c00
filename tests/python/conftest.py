import pytest
from hypothesis import HealthCheck, settings

import tightkv

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(params=tightkv.supported_isas())
def isa(request, monkeypatch):
    """Runs a test on every instruction set that this CPU has."""
    monkeypatch.setenv("TIGHTKV_ISA", request.param)
    assert tightkv.isa() == request.param
    return request.param


@pytest.fixture(params=[{}, {"sinks": 0, "recent": 0}], ids=["defaults", "all_sealed"])
def sealing(request):
    """The default exact tokens, and none, so that short inputs reach sealed pages too."""
    return request.param
