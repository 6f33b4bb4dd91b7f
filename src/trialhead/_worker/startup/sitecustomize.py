"""On the PYTHONPATH of a trial's own subprocesses, so that they import the same frozen code as the trial.

Any Python may run this, also one that has no trialhead.
"""

import os
import sys

_here = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _here]

if sys.hexversion >= 0x3090000:
    import importlib.machinery

    _file = os.path.join(os.path.dirname(_here), "frozen.py")
    _frozen = sys.modules["_trialhead_frozen"] = type(sys)("_trialhead_frozen")
    _frozen.__file__ = _file
    importlib.machinery.SourceFileLoader(_frozen.__name__, _file).exec_module(_frozen)
    _frozen.install(os.environ.get(_frozen.VARIABLE))

# Python runs only one module of this name, and this one has taken the place of the installation's.
_this = sys.modules.pop("sitecustomize")
try:
    import sitecustomize  # type: ignore[import-not-found]  # noqa: F401
finally:
    sys.modules.setdefault("sitecustomize", _this)
