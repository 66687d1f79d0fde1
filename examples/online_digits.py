"""Trains a small network on handwritten digits with each normalizer, one or two samples a step.

    python/env python examples/online_digits.py [--chart docs/online.svg]

The data is scikit-learn's copy of the UCI set by E. Alpaydin and C. Kaynak: 1797 images of 8 by 8.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import bnorm.torch
import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from sklearn.datasets import load_digits  # type: ignore[import-untyped]
from torch import Tensor, nn

TRAINING_IMAGES = 1200
LEARNING_RATE = 0.004  # for each sample, whatever the method and the batch
DELAYED_BATCH = 32


class Method(NamedTuple):
    name: str
    batch: int
    normalizer: Callable[[int], nn.Module]


METHODS = [
    Method("none", 1, nn.Identity),
    Method("batch norm", 32, bnorm.torch.BatchNorm2d),
    Method("batch norm", 2, bnorm.torch.BatchNorm2d),
    Method("OnlineNorm", 1, bnorm.torch.OnlineNorm),
    Method("DelayedBatchNorm", 1, bnorm.torch.DelayedBatchNorm),
    # The run is too short for the paper's schedule, so it starts with that one's last limits.
    Method("BatchRenorm", 2, partial(bnorm.torch.BatchRenorm, rmax=3, dmax=5)),
    Method("StreamingNorm", 2, bnorm.torch.StreamingNorm),
    Method("FilterResponseNorm", 1, bnorm.torch.FilterResponseNorm),
]


def network(method: Method) -> nn.Sequential:
    """Feature maps of 4 by 4, 2 by 2 and 2 by 2: a sample gives few values to each channel."""
    layers = nn.Sequential()
    for inputs, outputs, stride in [(1, 16, 2), (16, 32, 2), (32, 32, 1)]:
        convolution = nn.Conv2d(inputs, outputs, 3, stride, padding=1)
        # The default scale is too small for a network without a normalizer.
        nn.init.kaiming_normal_(convolution.weight)
        normalizer = method.normalizer(outputs)
        layers.extend([convolution, normalizer])
        if not isinstance(normalizer, bnorm.torch.FilterResponseNorm):  # which has its own
            layers.append(nn.ReLU())
    return layers.extend([nn.Flatten(), nn.Linear(32 * 2 * 2, 10)])


def train(method: Method, images: Tensor, labels: Tensor, epochs: int, seed: int) -> list[float]:
    """The error on the held-out images after each epoch, in percent. The seed also picks those."""
    torch.manual_seed(seed)
    shuffled = torch.randperm(len(images))
    training, test = shuffled[:TRAINING_IMAGES], shuffled[TRAINING_IMAGES:]
    model = network(method)
    optimizer = torch.optim.SGD(model.parameters(), LEARNING_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs)
    steps_per_batch = DELAYED_BATCH if method.name == "DelayedBatchNorm" else 1
    errors = []
    for _ in range(epochs):
        model.train()
        for step, batch in enumerate(training[torch.randperm(len(training))].split(method.batch)):
            loss = nn.functional.cross_entropy(model(images[batch]), labels[batch], reduction="sum")
            torch.autograd.backward(loss)
            if (step + 1) % steps_per_batch == 0:
                bnorm.torch.end_batch(model)
            optimizer.step()
            optimizer.zero_grad()
        schedule.step()
        with torch.no_grad():
            wrong = model.eval()(images[test]).argmax(1) != labels[test]
        errors.append(100 * wrong.double().mean().item())
    return errors


def draw(curves: dict[Method, Tensor], path: Path) -> None:
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    for method, errors in curves.items():
        style = "--" if method.name in ("none", "batch norm") else "-"
        epochs = range(1, errors.shape[1] + 1)
        axes.plot(epochs, errors.mean(0), style, label=f"{method.name}, batch {method.batch}")
    axes.set(xlabel="epoch", ylabel="test error, %", yscale="log")
    ticks = [1, 2, 5, 10, 20, 50]
    axes.set_yticks(ticks, [str(tick) for tick in ticks])
    axes.minorticks_off()
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "bnorm"}):
        figure.savefig(path, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="draw the curves into this file")
    options = parser.parse_args()
    if min(options.seeds, options.epochs) < 1:
        parser.error("it takes at least one seed and one epoch")
    torch.set_num_threads(1)
    # oneDNN is slower on images this small.
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)

    print(f"| Normalizer | Batch | Epoch 1 | Epoch {options.epochs} | Best and worst seed |")
    print("|---|---|---|---|---|")
    curves = {}
    for method in METHODS:
        runs = [train(method, images, labels, options.epochs, s) for s in range(options.seeds)]
        curves[method] = torch.tensor(runs)
        first, last = curves[method][:, 0], curves[method][:, -1]
        cells = f"{first.mean():.1f} | {last.mean():.1f} | {last.min():.1f}, {last.max():.1f}"
        print(f"| {method.name} | {method.batch} | {cells} |", flush=True)
    if options.chart:
        draw(curves, options.chart)


if __name__ == "__main__":
    main()
