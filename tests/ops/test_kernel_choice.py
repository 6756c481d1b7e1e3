"""Which back end of Pallas runs, by the device, JAX's version and `SPECDEC_PALLAS`."""

from types import SimpleNamespace

import jax
import pytest

from specdec.errors import SpecdecError
from specdec.ops.platforms import kernel_backend, tuned


@pytest.mark.parametrize(
    ("platform", "capability", "version", "choice", "expected"),
    [
        ("gpu", "9.0", (0, 11, 2), "", "triton"),
        ("gpu", "8.0", (0, 12, 2), "", "mosaic"),
        ("gpu", "8.6", (0, 11, 0), "", None),
        ("gpu", "9.0", (0, 11, 2), "off", None),
        ("gpu", "7.5", (0, 11, 2), "on", None),
        ("gpu", "gfx942", (0, 11, 2), "", None),
        ("tpu", "", (0, 11, 2), "", None),
        ("tpu", "", (0, 11, 2), "on", "tpu"),
        ("cpu", "", (0, 11, 2), "on", None),
    ],
)
def test_the_back_end(monkeypatch, platform, capability, version, choice, expected):
    card = SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(jax, "local_devices", lambda: [card])
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setenv("SPECDEC_PALLAS", choice)
    with tuned(forms=platform):
        assert kernel_backend() == expected


def test_an_unknown_choice_is_refused(monkeypatch):
    monkeypatch.setenv("SPECDEC_PALLAS", "0")
    with pytest.raises(SpecdecError, match="use on or off"):
        kernel_backend()
