import pytest

from specdec import ops
from specdec.ops.native import INSTRUCTION_SETS


@pytest.fixture
def kernels(monkeypatch):
    """Runs the test on the best native kernels."""
    monkeypatch.delenv("SPECDEC_KERNELS", raising=False)
    if not ops.native_available():
        pytest.skip("the native kernels are not available")


@pytest.fixture(params=INSTRUCTION_SETS)
def isa(request, kernels, monkeypatch):
    """Runs the test on each instruction set that this processor has."""
    monkeypatch.setenv("SPECDEC_KERNELS", request.param)
    if ops.instruction_set() != request.param:
        pytest.skip(f"this processor has no {request.param}")
    return request.param
