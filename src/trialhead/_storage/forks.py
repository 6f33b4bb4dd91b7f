"""obstore's threads don't survive a fork: in the child a request hangs, and can hang the parent too."""

from __future__ import annotations

import os
import sys

_inherited_obstore = False


def _after_fork() -> None:
    global _inherited_obstore
    _inherited_obstore = "obstore" in sys.modules


def obstore_is_usable() -> bool:
    return not _inherited_obstore


os.register_at_fork(after_in_child=_after_fork)
