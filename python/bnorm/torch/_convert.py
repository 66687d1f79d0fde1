"""Swapping a model's batch norms, by changing the class of each. The module objects stay, and with
them their Parameters, buffers, modes and hooks, and every reference to them."""

from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed import ProcessGroup
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm

from bnorm._settings import pack
from bnorm.torch import _formula
from bnorm.torch._modules import Activated, BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormAct
from bnorm.torch._sync import SyncBatchNorm

Model = TypeVar("Model", bound=nn.Module)


class RevertedBatchNormAct(Activated):
    """What `revert` makes of a `BatchNormAct`: the same state, run by PyTorch on any device."""

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Any:
        if isinstance(input, Proxy):
            return self._record(input, residual)
        z = _BatchNorm.forward(self, input)  # type: ignore[arg-type]
        return _formula.activate(z if residual is None else z + residual, pack(self.activation))


_OURS: dict[type[Any], type[Any]] = {
    nn.BatchNorm1d: BatchNorm1d,
    nn.BatchNorm2d: BatchNorm2d,
    nn.BatchNorm3d: BatchNorm3d,
    nn.SyncBatchNorm: SyncBatchNorm,
    RevertedBatchNormAct: BatchNormAct,
}
_THEIRS = {ours: theirs for theirs, ours in _OURS.items()}


def _swap(model: Model, classes: dict[type[Any], type[Any]]) -> Model:
    # By exact type: a subclass's forward may do more than normalize.
    for module in model.modules():
        if type(module) in classes:
            module.__class__ = classes[type(module)]
    return model


def convert(
    model: Model, *, sync: bool = False, process_group: ProcessGroup | None = None
) -> Model:
    """Make the model's torch.nn batch norms bnorm's, in place, and return it.

    With `sync` they all become `SyncBatchNorm`s over `process_group`.
    """
    _swap(model, _OURS)
    if sync:
        for module in model.modules():
            if type(module) in (BatchNorm1d, BatchNorm2d, BatchNorm3d, SyncBatchNorm):
                module.__class__ = SyncBatchNorm
                vars(module)["process_group"] = process_group
    return model


def revert(model: Model) -> Model:
    """Make the model's bnorm batch norms torch.nn's, in place, for export or a GPU; return it."""
    return _swap(model, _THEIRS)
