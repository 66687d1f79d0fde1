"""A layer's settings, as the extension takes them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from bnorm._core import Error

# In the order of bnorm_activation.
ActivationName: TypeAlias = Literal[
    "identity", "relu", "clamp", "leaky_relu", "hardswish", "sigmoid", "tanh", "silu", "gelu"
]
ACTIVATION_NAMES: tuple[ActivationName, ...] = get_args(ActivationName)

# The activation's number, min_val, max_val and negative_slope.
PackedActivation: TypeAlias = tuple[int, float, float, float]
# The channel axis, training, eps, momentum and the activation.
Settings: TypeAlias = tuple[int, bool, float, float | None, PackedActivation]


@dataclass(frozen=True)
class Activation:
    """An activation with its numbers. Where the defaults will do, its name is enough.

    "clamp" limits to [min_val, max_val], which is ReLU6 by default. "gelu" is the erf form.
    """

    name: ActivationName
    min_val: float = 0.0
    max_val: float = 6.0
    negative_slope: float = 0.01

    def __post_init__(self) -> None:
        if self.name not in ACTIVATION_NAMES:
            raise Error(f"unknown activation {self.name!r}; choose from {ACTIVATION_NAMES}")


def pack(activation: Activation | ActivationName) -> PackedActivation:
    if not isinstance(activation, Activation):
        return _BY_NAME.get(activation) or pack(Activation(activation))
    number = ACTIVATION_NAMES.index(activation.name)
    return number, activation.min_val, activation.max_val, activation.negative_slope


_BY_NAME: dict[str, PackedActivation] = {name: pack(Activation(name)) for name in ACTIVATION_NAMES}
IDENTITY = pack("identity")
