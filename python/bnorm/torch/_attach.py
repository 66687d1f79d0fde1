"""Hands the extension what it needs of PyTorch, so that it is built against no version of it."""

import ctypes
import sys
from contextlib import suppress

import torch
from torch import Tensor

from bnorm import _core


def _addresses(*names: str) -> list[int | None]:
    """Of functions in PyTorch's libraries, or in those that they are linked to."""
    library = ctypes.CDLL("torch_cpu" if sys.platform == "win32" else torch._C.__file__)
    return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]


def _openmp() -> list[int | None]:
    """Zeros, for one thread, if PyTorch was built without OpenMP."""
    with suppress(AttributeError):
        return _addresses("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    return [0, 0, 0]


def attach(exchange_api: object = getattr(Tensor, "__dlpack_c_exchange_api__", None)) -> None:
    """Without DLPack's C exchange API, tensors are read through the slower `to_dlpack`."""
    _core.attach_torch(
        (Tensor, torch.nn.Parameter),
        (torch._C._to_dlpack, exchange_api),
        (Tensor._cdata, Tensor.is_neg),
        _addresses("aoti_torch_get_storage_size", "aoti_torch_get_storage_offset"),
        torch.get_num_threads,
        _openmp(),
    )


attach()
