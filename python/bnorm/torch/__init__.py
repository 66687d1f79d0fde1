"""PyTorch modules that run on bnorm's kernels."""

from bnorm.torch._convert import convert, revert
from bnorm.torch._modules import BatchNorm1d, BatchNorm2d, BatchNorm3d, BatchNormAct
from bnorm.torch._sync import SyncBatchNorm

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "BatchNormAct",
    "SyncBatchNorm",
    "convert",
    "revert",
]
