"""Turn options into plain Python values where they come in, so that they compare and save."""

from math import isfinite
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor


def plain(value: Any) -> Any:
    """A value with Python's numbers and lists in place of NumPy's and torch's, at any depth.

    Examples:
        >>> plain({"hidden": (np.int64(8), 8), "rate": np.float32(0.5)})
        {'hidden': (8, 8), 'rate': 0.5}
    """
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if type(value) is dict:
        return {plain(key): plain(item) for key, item in value.items()}
    return value


def real_number(name: str, value: Any) -> float:
    """A finite number of any numeric type, as a `float`."""
    number = plain(value)
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a number; got {value!r}.")
    if not isfinite(number):
        raise ValueError(f"{name} must be finite; got {value}.")
    return float(number)


def whole_number(name: str, value: Any, minimum: int | None = None) -> int:
    """A whole number of any numeric type, as an `int`.

    Examples:
        >>> whole_number("depth", np.int64(3)), whole_number("max_steps", 1e3)
        (3, 1000)
    """
    number = plain(value)
    if isinstance(number, bool) or not isinstance(number, Real):
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if not isfinite(number) or number % 1:
        raise ValueError(f"{name} must be a whole number; got {value}.")
    if minimum is not None and number < minimum:
        raise ValueError(f"{name} must be at least {minimum}; got {value}.")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """A truth value as a `bool`. Text is refused, since `"False"` would count as true."""
    truth = plain(value)
    if truth not in (True, False):
        raise TypeError(f"{name} must be True or False; got {value!r}.")
    return bool(truth)
