"""Batch normalization for CPUs. NumPy functions are here; PyTorch modules are in `bnorm.torch`."""

from bnorm import _core
from bnorm._core import Error, NonFiniteWarning, best_isa
from bnorm._numpy import (
    Gradients,
    Trained,
    backward_eval,
    backward_train,
    forward_eval,
    forward_train,
)
from bnorm._settings import Activation

__version__ = _core.version
__all__ = [
    "Activation",
    "Error",
    "Gradients",
    "NonFiniteWarning",
    "Trained",
    "backward_eval",
    "backward_train",
    "best_isa",
    "forward_eval",
    "forward_train",
]

Activation.__module__ = __name__  # as pickled models name it
