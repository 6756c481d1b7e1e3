"""What specdec knows about a kind of device, and the sizes that follow from it."""

import contextlib
import math
import re
from typing import Any, NamedTuple

import jax


class DeviceFacts(NamedTuple):
    ridge: int
    """The tokens at which a pass's arithmetic takes as long as reading its weights."""
    has_bfloat16: bool = True
    """Without it, the default is float16: XLA would widen each bfloat16 matrix at every pass."""
    launch_bytes: float = 0
    """What it could read in the time that it takes to start one layer's kernels."""

    @property
    def chunk(self) -> int:
        """Tokens in a prefill pass: enough to hide reading the weights. More only waste memory."""
        return max(128, self._rounded_ridge)

    @property
    def widest_pass(self) -> int:
        """The most tokens a row that `auto` tries to verify. Well below the ridge they are free."""
        return min(max(16, self._rounded_ridge // 4), 64)

    @property
    def _rounded_ridge(self) -> int:
        return 2 ** round(math.log2(self.ridge))


_GPU_LAUNCHES, _TPU_LAUNCHES = 40e-6, 10e-6  # Assumed seconds: a GPU's layer has 20 kernels.
# Peak dense 16-bit FLOP/s over bytes/s, and bytes/s, from the makers' data sheets. The first match
# counts.
_KINDS = {
    r"\bcpu\b": DeviceFacts(8),
    r"TPU v6": DeviceFacts(560, launch_bytes=1640e9 * _TPU_LAUNCHES),
    r"TPU": DeviceFacts(256, launch_bytes=819e9 * _TPU_LAUNCHES),
    r"\bL4\b": DeviceFacts(410, launch_bytes=300e9 * _GPU_LAUNCHES),
    r"\bL40S?\b": DeviceFacts(410, launch_bytes=864e9 * _GPU_LAUNCHES),
    r"\bA100": DeviceFacts(150, launch_bytes=2039e9 * _GPU_LAUNCHES),
    r"\bA10": DeviceFacts(150, launch_bytes=600e9 * _GPU_LAUNCHES),
    r"\b(GH|[HB])[12]00|MI3": DeviceFacts(256, launch_bytes=3350e9 * _GPU_LAUNCHES),
    r"": DeviceFacts(160, launch_bytes=1000e9 * _GPU_LAUNCHES),  # An RTX 4090.
}
_WITHOUT_BFLOAT16 = DeviceFacts(140, False, 320e9 * _GPU_LAUNCHES)  # A V100's ridge, a T4's memory.

_assumed = jax.make_user_context(None)


def device_facts(device: Any = None) -> DeviceFacts:
    """The facts of a JAX device. By default, of the one that programs are compiled for."""
    if device is None and _assumed.value:
        return _assumed.value
    device = device or jax.local_devices()[0]
    # Only NVIDIA's GPUs give a number such as "7.5" here.
    if re.fullmatch(r"[1-7]\.\d+", str(getattr(device, "compute_capability", ""))):
        return _WITHOUT_BFLOAT16
    return next(facts for kind, facts in _KINDS.items() if re.search(kind, device.device_kind))


def assuming(facts: DeviceFacts) -> contextlib.AbstractContextManager[None]:
    """Sizes this thread's programs by `facts`: for an absent device, or to try other sizes."""
    return _assumed(facts)
