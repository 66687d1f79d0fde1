"""The modules, and the choice of a path for each call."""

from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled, nn
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase

from bnorm import _core
from bnorm._settings import IDENTITY, Activation, ActivationName, PackedActivation, pack
from bnorm.torch import _eager, _formula, _ops


class Norm(_NormBase):
    """torch.nn's parameters and buffers, with `bias=False` on every version of PyTorch."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(num_features, eps, momentum, affine, track_running_stats, device, dtype)
        if not bias:
            self.register_parameter("bias", None)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.weight is not None:
            nn.init.ones_(self.weight)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def _plan(
        self, activation: PackedActivation
    ) -> tuple[Tensor | None, Tensor | None, _eager.Call]:
        """Which statistics to use and which to move, by torch.nn's rules."""
        weight: Tensor | None
        bias: Tensor | None
        try:  # several times faster than Module.__getattr__
            parameters, buffers = self._parameters, self._buffers
            weight, bias = parameters["weight"], parameters["bias"]
            mean, var = buffers["running_mean"], buffers["running_var"]
            counter = buffers["num_batches_tracked"]
        except KeyError:  # pruned or parametrized
            weight, bias, mean, var = self.weight, self.bias, self.running_mean, self.running_var
            counter = self.num_batches_tracked
        training, momentum = self.training, self.momentum
        if not training:
            training, momentum, counter = mean is None and var is None, 0.0, None
        elif not self.track_running_stats:
            momentum, mean, var, counter = 0.0, None, None, None
        elif momentum is None and counter is None:
            momentum = 0.0
        return weight, bias, ((1, training, self.eps, momentum, activation), mean, var, counter)

    def _normalize(
        self, x: Tensor, residual: Tensor | None, activation: PackedActivation
    ) -> Tensor:
        plain = type(x) is Tensor or type(x) is nn.Parameter
        if not plain:
            if isinstance(x, Proxy):
                return self._record(x, residual)
            _ops.check_tensors(x)
        self._check_input_dim(x)  # type: ignore[no-untyped-call]
        weight, bias, call = self._plan(activation)
        if is_dynamo_compiling():
            transformed = False
        else:
            transformed = _are_functorch_transforms_active() or forward_ad._current_level >= 0
            if plain and not (transformed or _len_torch_dispatch_stack() or _is_tracing()):
                run = _eager.record if is_grad_enabled() else _eager.infer
                try:
                    return run(x, weight, bias, residual, call)
                except _core.OpaqueTensorError:
                    pass
                except RuntimeError:  # for a sparse tensor, there is a clearer one
                    _ops.check_tensors(x)
                    raise
        settings, mean, var, counter = call
        _ops.check_tensors(x, weight, bias, residual, mean, var, counter)
        if not transformed:
            return _ops.normalize(x, weight, bias, residual, call)
        y = _formula.normalize(settings, x, weight, bias, residual, mean, var)
        if settings[1] and any(tensor is not None for tensor in (mean, var, counter)):
            _ops.normalize(x.detach(), None, None, None, call)
        return y

    def _record(self, x: Any, residual: Any) -> Any:
        """Stays one node of a torch.fx graph, as torch.nn's modules do."""
        arguments = (x,) if residual is None else (x, residual)
        return x.tracer.create_proxy("call_module", x.tracer.path_of_module(self), arguments, {})


class Plain(Norm, _BatchNorm):
    def forward(self, input: Tensor) -> Tensor:
        return self._normalize(input, None, IDENTITY)

    def __prepare_scriptable__(self) -> NoReturn:
        raise _core.Error("TorchScript needs torch.nn's modules: call bnorm.torch.revert(model)")


class BatchNorm1d(Plain, nn.BatchNorm1d):
    """`torch.nn.BatchNorm1d` on bnorm's kernels, for (N, C) or (N, C, L)."""


class BatchNorm2d(Plain, nn.BatchNorm2d):
    """`torch.nn.BatchNorm2d` on bnorm's kernels, for (N, C, H, W)."""


class BatchNorm3d(Plain, nn.BatchNorm3d):
    """`torch.nn.BatchNorm3d` on bnorm's kernels, for (N, C, D, H, W)."""


def check_any_rank(input: Tensor) -> None:
    if input.dim() < 2:
        raise _core.Error(f"expected at least 2D input (got {input.dim()}D input)")


class Activated(Norm):
    """Not a `_BatchNorm`: tools that fold or replace those would drop the activation."""

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        activation: Activation | ActivationName = "relu",
    ) -> None:
        pack(activation)  # refuses an unknown one now
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )
        self.activation = activation

    def extra_repr(self) -> str:
        return f"{_NormBase.extra_repr(self)}, activation={self.activation!r}"

    def _check_input_dim(self, input: Tensor) -> None:
        check_any_rank(input)


class BatchNormAct(Activated):
    """`activation(batch_norm(input) + residual)` in one pass, for (N, C) or any spatial rank.

    Its other arguments and its `state_dict` are those of `torch.nn.BatchNorm2d`.
    """

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if isinstance(residual, Tensor) and residual.dtype != input.dtype:
            # As addition would: under autocast a float32 shortcut meets a 16-bit branch.
            dtype = torch.promote_types(input.dtype, residual.dtype)
            input, residual = input.to(dtype), residual.to(dtype)
        return self._normalize(input, residual, pack(self.activation))
