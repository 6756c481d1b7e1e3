"""The one exception that bad input raises, and the checks that many modules share.

JAX and NumPy are imported where they are used, so that `specdec --help` needs neither.
"""

import math
import numbers
import sys
from typing import Any


class SpecdecError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class PromptTooLong(SpecdecError):
    """The server tells this apart, since clients then shorten their history."""


def check_integer(name: str, value: object, low: int, high: int = 2**31 - 1) -> None:
    """Refuses anything but a whole number in `[low, high]`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise SpecdecError(f"{name} must be a whole number, not {value!r:.60}.")
    if not low <= int(value) <= high:
        raise SpecdecError(f"{name} must be from {low:,} to {high:,}, not {int(value):,}.")


def check_number(name: str, value: object, low: float, high: float = math.inf) -> None:
    """Refuses anything but a finite number in `[low, high]`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise SpecdecError(f"{name} must be a number, not {value!r:.60}.")
    is_beyond_floats = isinstance(value, int) and abs(value) > sys.float_info.max
    if is_beyond_floats or not (math.isfinite(value) and low <= float(value) <= high):
        wanted = f"from {low} to {high}" if math.isfinite(high) else f"finite and at least {low}"
        raise SpecdecError(f"{name} must be {wanted}, not {value!s:.60}.")


def check_switch(name: str, value: object) -> None:
    """Refuses anything but True and False, since a string such as "false" would count as true."""
    import numpy as np

    if not isinstance(value, bool | np.bool_):
        raise SpecdecError(f"{name} must be True or False, not {value!r:.60}.")


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    """Refuses anything but an instance of `kind`, which the message calls `wanted`."""
    if not isinstance(value, kind):
        raise SpecdecError(f"{name} must be {wanted}, not {type(value).__name__}.")


def set_number(record: object, name: str, low: float, high: float = math.inf) -> None:
    """Checks a frozen record's field and makes it a float, so that 1 and 1.0 compile once."""
    import jax

    value = getattr(record, name)
    if not isinstance(value, jax.core.Tracer):
        value = value.item() if isinstance(value, jax.Array) and value.ndim == 0 else value
        check_number(name, value, low, high)
        object.__setattr__(record, name, float(value))


def set_integer(record: object, name: str, low: int, high: int = 2**31 - 1) -> None:
    """Checks a frozen record's field and makes it a Python integer."""
    import jax

    value = getattr(record, name)
    if not isinstance(value, jax.core.Tracer):
        value = value.item() if isinstance(value, jax.Array) and value.ndim == 0 else value
        check_integer(name, value, low, high)
        object.__setattr__(record, name, int(value))
