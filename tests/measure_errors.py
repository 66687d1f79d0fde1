"""Prints the tables of docs/accuracy.md: bnorm-errors' records, and PyTorch on the same inputs."""

import io
import json
import subprocess
import sys

import numpy as np
import torch

EPS = 1e-5
HEADINGS = {
    "hard": ["Input", "bnorm (N,C)", "bnorm NCHW", "PyTorch (N,C)", "PyTorch NCHW"],
    "shares": ["Type and ISA", "y", "running variance", "dbias", "dweight", "dx"],
    "activations": ["Activation", "Largest slope", "Error / (1 + \\|y\\|)", "Error in the slope"],
}


def pytorch_errors(x, training, bias):
    """The largest error in y, with x as rows and as the planes that hard_inputs.h makes of it."""
    channels = x.shape[1]
    bias = torch.full((channels,), bias)
    exact = np.zeros(x.shape)
    running = torch.tensor(x[0]), torch.zeros(channels)
    if training:
        wide = x.astype(np.longdouble)
        exact = ((wide - wide.mean(0)) / np.sqrt(wide.var(0) + EPS)).astype(np.float64)
        running = None, None
    rows = torch.tensor(x), torch.tensor(exact) + bias
    planes = [t.reshape(4, -1, channels).transpose(1, 2).contiguous() for t in rows]
    for data, expected in rows, planes:
        y = torch.nn.functional.batch_norm(data, *running, bias=bias, training=training, eps=EPS)
        yield (y - expected).abs().max().item()


def cell(table, column, value):
    if table == "shares":
        return f"{value:.1%}"
    digits = 3 if (table, column) == ("activations", 0) else 2
    text = f"{value:.{digits}g}" if value >= 0.01 or value == 0 else f"{value:.1e}"
    return text.replace("e-0", "e-").replace("nan", "NaN")


def main(program):
    torch.set_num_threads(1)
    records = io.BytesIO(subprocess.run([program], stdout=subprocess.PIPE, check=True).stdout)
    tables = {name: [row, ["---"] * len(row)] for name, row in HEADINGS.items()}
    while line := records.readline():
        record = json.loads(line)
        table, name, errors = record["table"], record["name"], record["errors"]
        if table == "hard":
            count, channels = record["shape"]
            x = np.frombuffer(records.read(4 * count * channels), np.float32).reshape(count, -1)
            errors += pytorch_errors(x, bool(record["training"]), float(record["bias"]))
            name = f"({count},{channels}) {name}"
        tables[table].append([name, *(cell(table, i, error) for i, error in enumerate(errors))])
    print(f"PyTorch {torch.__version__}, {torch.backends.cpu.get_cpu_capability()}, one thread")
    for rows in tables.values():
        print("", *(f"| {' | '.join(row)} |" for row in rows), sep="\n")


if __name__ == "__main__":
    main(sys.argv[1])
