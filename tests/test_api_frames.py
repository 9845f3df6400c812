"""Frames wherever Python takes a file."""

import numpy as np
import pandas as pd
import polars as pl
import pytest

from peer import PeerError
from tests.support import SIGNALS, TARGET, TIMES, free_port

INDEX = pd.DatetimeIndex(TIMES.astype("M8[s]"))
SOLD = pd.DataFrame({"x": SIGNALS[0]}, INDEX)
LISTING = {"columns": ["x"], "epsilon": 8, "cost": 0.001}


def test_a_purchase_from_two_frames(market):
    seller = market.peer("s", address=f"127.0.0.1:{free_port()}")
    seller.trust(market.learner.card())
    market.learner.trust(seller.card())
    seller.publish(name="l", data=SOLD, **LISTING)
    own = pl.DataFrame({"time": TIMES.astype("M8[us]"), "y": TARGET})
    with seller.serve():
        result = market.learner.buy(**market.task | {"data": own})
    assert result.loss.gain > 0.3
    given, trained_on = market.learner.predict(own.to_pandas()), market.learner.predict()
    np.testing.assert_array_equal(given["forecast"], trained_on["forecast"])
    assert len([*(market.learner.home.path / "frames").iterdir()]) == 1


def test_a_frame_is_not_drawn_twice(market):
    seller = market.peer("s")
    seller.publish(name="l", data=SOLD, **LISTING)
    assert seller.publish(name="l", data=SOLD.copy(), **LISTING).new_records == 0
    for frame in (SOLD, SOLD.assign(other=1)):
        with pytest.raises(PeerError, match="already drawn"):
            seller.publish(name="copy", data=frame, **LISTING)
