import runpy
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples/online_digits.py"


def test_every_normalizer_learns_the_digits_in_one_epoch(request, monkeypatch, capsys, tmp_path):
    pytest.importorskip("sklearn", reason="the digits come with scikit-learn")
    pytest.importorskip("matplotlib", reason="the example draws with it")
    chart = tmp_path / "curves.svg"
    monkeypatch.setattr(sys, "argv", ["digits", "--seeds=1", "--epochs=1", f"--chart={chart}"])
    # The example changes both for the whole process.
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", True)
    runpy.run_path(str(EXAMPLE), run_name="__main__")

    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    errors = [float(row[2]) for row in rows]
    assert len(errors) == 8
    assert max(errors) < 45  # guessing gives 90
    assert "OnlineNorm, batch 1" in chart.read_text()
