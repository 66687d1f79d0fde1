"""Batch norm in PyTorch operations, for what needs derivatives beyond the library's: double
backward, forward-mode AD and `torch.func`. It computes in float64, to stay as accurate."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from bnorm._core import Error
from bnorm._settings import ACTIVATION_NAMES, PackedActivation, Settings


def activate(z: Tensor, activation: PackedActivation) -> Tensor:
    number, min_val, max_val, negative_slope = activation
    name = ACTIVATION_NAMES[number]
    if name == "clamp":
        return F.hardtanh(z, min_val, max_val)
    if name == "leaky_relu":
        return F.leaky_relu(z, negative_slope)
    return z if name == "identity" else getattr(F, name)(z)


def _per_channel(vector: Tensor, x: Tensor) -> Tensor:
    return vector.double().reshape(x.shape[1], *[1] * (x.dim() - 2))


def _other_axes(x: Tensor) -> list[int]:
    return [0, *range(2, x.dim())]


def _standardize(
    settings: Settings, x: Tensor, mean: Tensor | None, var: Tensor | None
) -> tuple[Tensor, Tensor]:
    """x̂ and invstd."""
    _, training, eps, _, _ = settings
    if training or mean is None or var is None:
        centred = x.double() - x.double().mean(_other_axes(x), keepdim=True)
        var = centred.square().mean(_other_axes(x))
    else:
        centred = x.double() - _per_channel(mean, x)
    invstd = (_per_channel(var, x) + eps).rsqrt()
    return centred * invstd, invstd


def _affine(
    z: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> Tensor:
    if weight is not None:
        z = z * _per_channel(weight, z)
    if bias is not None:
        z = z + _per_channel(bias, z)
    return z if residual is None else z + residual


def normalize(
    settings: Settings,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
) -> Tensor:
    """Changes no state."""
    if settings[1] and x.numel() == x.shape[1]:
        raise Error("Expected more than 1 value per channel when training")
    if residual is not None and residual.shape != x.shape:
        raise Error("residual must have the shape of x")
    standard, _ = _standardize(settings, x, running_mean, running_var)
    return activate(_affine(standard, weight, bias, residual), settings[4]).to(x.dtype)


def gradients(
    settings: Settings,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    saved: Tensor,
    dy: Tensor,
    wanted: Sequence[bool],
) -> tuple[Tensor | None, ...]:
    """Those of x, weight, bias and residual, in float64: autograd casts each to its operand's."""
    _, training, _, _, activation = settings
    standard, invstd = _standardize(settings, x, *saved.chunk(2))
    g = dy.double()
    if activation[0]:
        differentiable = torch.is_grad_enabled()
        z = _affine(standard, weight, bias, residual)
        with torch.enable_grad():
            z.requires_grad_()
            (g,) = torch.autograd.grad(activate(z, activation), z, g, create_graph=differentiable)
    dweight, dbias = (g * standard).sum(_other_axes(x)), g.sum(_other_axes(x))
    dx = g
    if training:
        count = x.numel() // x.shape[1]
        dx = g - (_per_channel(dbias, x) + standard * _per_channel(dweight, x)) / count
    dx = _affine(dx * invstd, weight, None, None)
    return tuple(t if w else None for t, w in zip((dx, dweight, dbias, g), wanted, strict=False))
