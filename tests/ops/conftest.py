import jax
import pytest

from specdec import ops
from specdec.ops.native import INSTRUCTION_SETS
from specdec.ops.platforms import tuned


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


@pytest.fixture(params=["triton", "mosaic", "tpu"])
def backend(request):
    """Runs the test in the interpreter of each of Pallas' back ends that this JAX has."""
    name = request.param
    if name == "mosaic" and jax.__version_info__ < (0, 12, 1):
        pytest.skip("This JAX's Mosaic GPU is too old.")
    with tuned(forms="tpu", kernels=True) if name == "tpu" else tuned(forms="gpu", kernels=name):
        yield name
