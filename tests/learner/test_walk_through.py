"""The pandas walk-through in the docs, and a purchase from a seller that shows no preview."""

import re
from pathlib import Path

import pytest

from tests.support import free_port

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "python.md"


def follow(folder, monkeypatch, *changes):
    code = re.search(r"## From two frames.*?```python\n(.*?)```", PAGE.read_text(), re.DOTALL)[1]
    for old, new in (("7401", str(free_port())), *changes):
        assert old in code
        code = code.replace(old, new)
    monkeypatch.chdir(folder)
    exec(code, names := {})
    return names


@pytest.mark.slow
def test_two_frames_lead_to_a_backtest(tmp_path, monkeypatch, capsys):
    names = follow(tmp_path, monkeypatch)
    loss = names["tested"].loss
    assert loss.metric == "pinball loss"
    assert loss.gain > 0.4
    assert 0.7 < loss.scores["coverage"].market < 0.9
    assert names["forecasts"]["time"].max() > names["hours"][-1].tz_localize(None)
    assert len(capsys.readouterr().out.splitlines()) < 15
    assert sorted(path.name for path in tmp_path.iterdir()) == ["utility", "weather"]


def test_a_seller_with_no_preview_is_bought_through_a_sample(tmp_path, monkeypatch):
    changes = [
        ("epsilon=6", "epsilon=6, preview_epsilon=0"),
        ("print(learner.buy(", "print(result := learner.buy("),
        (", quantiles=[0.1, 0.5, 0.9]", ', model="linear"'),
        ('"q0.1", "q0.9", ', ""),
    ]
    (seller,) = follow(tmp_path, monkeypatch, *changes)["result"].sellers
    assert (seller.verdict, seller.sampled, seller.bought) == ("useful", True, True)
