"""Hands the extension what it needs of PyTorch, so that it is built against no version of it."""

import ctypes
from contextlib import suppress

import torch
from torch import Tensor

from bnorm import _core


def _empty(like: Tensor, order: tuple[int, ...]) -> Tensor:
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device="cpu")


def _assign(destination: Tensor, source: Tensor) -> None:
    destination.copy_(source.detach())


def _openmp() -> list[int | None]:
    """The entry points of the OpenMP runtime that PyTorch is linked to, or zeros."""
    names = ("GOMP_parallel", "omp_get_thread_num", "omp_get_num_threads")
    with suppress(AttributeError):
        library = ctypes.CDLL(torch._C.__file__)
        return [ctypes.cast(library[name], ctypes.c_void_p).value for name in names]
    return [0] * len(names)


def attach(exchange_api: object = getattr(Tensor, "__dlpack_c_exchange_api__", None)) -> None:
    """Without DLPack's C exchange API, tensors are read through the slower `to_dlpack`."""
    _core.attach_torch(
        (_empty, _assign),
        (Tensor, torch.nn.Parameter),
        (torch._C._to_dlpack, exchange_api),
        (Tensor.untyped_storage, Tensor.storage_offset, Tensor.is_neg, torch.UntypedStorage.nbytes),
        torch._C._increment_version,
        torch.get_num_threads,
        _openmp(),
    )


attach()
