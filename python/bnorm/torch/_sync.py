"""Batch norm over the batches of several processes."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from bnorm import _core
from bnorm._settings import IDENTITY
from bnorm.torch import _eager, _ops
from bnorm.torch._modules import Plain, check_any_rank

Model = TypeVar("Model", bound=nn.Module)


def _gather_moments(x: Tensor, group: dist.ProcessGroup | None) -> bytearray:
    """Every process's records, in order of rank, so that all merge them to the same bits."""
    mine = _core.moments(x)
    size = dist.get_world_size(group)
    parts = bytearray(size * len(mine))
    rows = torch.frombuffer(parts, dtype=torch.uint8).chunk(size)
    dist.all_gather(list(rows), torch.frombuffer(mine, dtype=torch.uint8), group)
    return parts


class _Synchronized(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        call: _eager.Call,
        group: dist.ProcessGroup | None,
    ) -> Tensor:
        settings, mean, var, counter = call
        parts = _gather_moments(x, group)
        y = _eager.empty_output(x)
        saved = _core.forward(settings, x, weight, bias, None, mean, var, counter, y, True, parts)
        total = memoryview(parts).cast("Q")[0]  # the count in the first merged record
        ctx.call = settings, saved, bias, total, group
        ctx.save_for_backward(x, weight)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> _eager.Operands:
        settings, saved, bias, total, group = ctx.call
        x, weight = ctx.saved_tensors
        wanted = (*ctx.needs_input_grad[:3], False)
        dx, dweight, dbias, _ = _eager.empty_gradients(x, weight, bias, wanted)
        operands = settings, x, weight, None, None, saved, dy.as_subclass(Tensor).resolve_neg()
        sums = bytearray(len(saved))  # also two doubles for each channel
        _core.backward(*operands, None, dweight, dbias, None, sums, None)
        # Even if this process wants no dx: another may.
        dist.all_reduce(torch.frombuffer(sums, dtype=torch.float64), group=group)
        if dx is not None:
            _core.backward(*operands, dx, None, None, None, sums, total)
        return dx, dweight, dbias, None, None


class SyncBatchNorm(Plain):
    """`torch.nn.SyncBatchNorm` for the CPU: training uses the statistics of all processes' batches.

    The batches may be unequal or empty. It is no subclass of torch.nn's, because
    DistributedDataParallel refuses those on the CPU.
    """

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: dist.ProcessGroup | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )
        self.process_group = process_group

    def _check_input_dim(self, input: Tensor) -> None:
        check_any_rank(input)

    def forward(self, input: Tensor) -> Tensor:
        distributed = self.training and dist.is_available() and dist.is_initialized()
        if not distributed or dist.get_world_size(self.process_group) < 2:
            return super().forward(input)
        if torch.compiler.is_compiling():
            y: Tensor = torch.compiler.disable(self._synchronized)(input)
            return y
        return self._synchronized(input)

    def _synchronized(self, x: Tensor) -> Tensor:
        self._check_input_dim(x)
        if x.shape[1] != self.num_features:  # a collective of unequal sizes can abort them all
            raise _core.Error(f"x has {x.shape[1]} channels, not {self.num_features}")
        weight, bias, call = self._plan(IDENTITY)
        _ops.check_tensors(x, weight, bias, *call[1:])
        x = x.as_subclass(Tensor).resolve_neg()
        y: Tensor = _Synchronized.apply(x, weight, bias, call, self.process_group)
        return y

    @classmethod
    def convert_sync_batchnorm(
        cls, module: Model, process_group: dist.ProcessGroup | None = None
    ) -> Model:
        """`bnorm.torch.convert(module, sync=True)`, under torch.nn's name."""
        from bnorm.torch._convert import convert  # which imports this module

        return convert(module, sync=True, process_group=process_group)
