"""`signal`'s own functions, without the enums that it wraps them in.

The wrapper raises and formats an error for each handler that is a function. In a fresh fork that copies
dozens of pages.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

_signal = importlib.import_module("_signal")

DEFAULT: int = _signal.SIG_DFL
IGNORE: int = _signal.SIG_IGN
set_handler: Callable[[int, Any], Any] = _signal.signal
get_handler: Callable[[int], Any] = _signal.getsignal
