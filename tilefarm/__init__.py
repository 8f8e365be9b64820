"""tilefarm finds the fastest correct kernel for each dispatch of a program, and hands it to IREE.

run = tilefarm.run("sweep.yaml")
run.best()
run.export("tuned/")
"""

import importlib
from typing import TYPE_CHECKING

from tilefarm.errors import InputError, TilefarmError

if TYPE_CHECKING:
    from tilefarm.tuner.api import compile, extract, run, verify
    from tilefarm.tuner.runs import Run, open

__version__ = "0.1.0"
__all__ = ["InputError", "Run", "TilefarmError", "compile", "extract", "open", "run", "verify"]
_LIGHT = {"Run": "runs", "open": "runs"}  # These need less than all of `api`.


def __getattr__(name: str) -> object:
    # Loaded on first use: a machine that only compiles and times has no Ray, Optuna or pydantic.
    if name in __all__:
        return getattr(importlib.import_module(f"tilefarm.tuner.{_LIGHT.get(name, 'api')}"), name)
    raise AttributeError(f"module 'tilefarm' has no attribute {name!r}")
