"""The own model of a day-ahead task, with no lags given, beside mlforecast and plain LightGBM.

All three forecast three quantiles of the next day at 09:00, train on the same first 70% of a
series, and are scored on the same rows. Set BENCH_SCENARIOS to the folder of the scenarios.
"""

import os
import time
import warnings
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from lightgbm import LGBMRegressor

from peer.base.process import one_blas_thread
from peer.home.settings import LearnerSettings
from peer.kinds.columns.task import ColumnTask
from scripts.benchmarks.table import Row, figure

GATE_HOUR, LEVELS = 9, (0.1, 0.5, 0.9)
HORIZONS = list(range(1, 25))
# By folder: its files, the target, and the features that are known ahead.
SERIES = {
    "victoria": ("demand.csv", "demand", ["workday"]),
    "bikes": ("rentals.csv", "users", ["workingday"]),
    "wind": ("*.csv", "power", []),
    "beijing": ("*.csv", "pm25", []),
    "irish": ("*.csv", "wind_knots", []),
}


def on_grid(path, target, known):
    """One row for each step, on the file's own clock."""
    table = pd.read_csv(path)
    times = pd.to_datetime(table.pop("time")).dt.tz_localize(None)
    table = table.set_index(times)[[target, *known]].rename(columns={target: "y"})
    table = table.asfreq(times.diff().median())
    return table.assign(**{name: table[name].ffill() for name in known})


def leads(table):
    """Each row's steps from the newest value at its gate. A day's value comes once it has ended."""
    step = table.index[1] - table.index[0]
    if step >= pd.Timedelta(days=1):
        return np.full(len(table), 2)
    gates = table.index.normalize() - pd.Timedelta(hours=24 - GATE_HOUR)
    return np.asarray((table.index - gates) // step)


def learners():
    return {
        f"q{level}": LGBMRegressor(objective="quantile", alpha=level, n_jobs=1, verbose=-1)
        for level in LEVELS
    }


def steps_a_day(table):
    return pd.Timedelta(days=1) // (table.index[1] - table.index[0])


def ours(table, known, folder, **when):
    """The forecasts for the hold-out, and the CPU seconds of all that `peer fit` computes."""
    table.dropna().to_csv(path := folder / "series.csv")
    keys = {"features": known, "known_ahead": known, "quantiles": LEVELS}
    task = ColumnTask(LearnerSettings(data=path, target="y", **when, **keys))
    started = time.process_time()
    with one_blas_thread():
        training = task.train({})
        training.refitted()
    scored = training.scored[0]
    found = pd.DataFrame(scored.alone[:, 1:], scored.times.astype("M8[us]"))
    return found, time.process_time() - started


def same_hour(table, known, start):
    """One LightGBM for each quantile."""
    day, past, lead = steps_a_day(table), table["y"].ffill(), leads(table)
    newest = np.maximum(np.arange(len(table)) - lead, 0)
    inputs = {f"{n} days": past.shift(n * day).where(n * day >= lead) for n in (1, 2, 3, 7, 14)}
    inputs |= {f"mean {n}": past.rolling(n, 1).mean().to_numpy()[newest] for n in (1, day, 7 * day)}
    inputs |= {"lead": lead, "weekday": table.index.dayofweek, "month": table.index.month}
    x = table[known].assign(**inputs).to_numpy()
    train = (table.index < start) & table["y"].notna()
    found = [model.fit(x[train], table["y"][train]).predict(x) for model in learners().values()]
    return pd.DataFrame(np.transpose(found), table.index)


def direct_models(table, known, start, horizons):
    """mlforecast: one LightGBM for each horizon and quantile, its table, and its CPU seconds."""
    from mlforecast import MLForecast
    from mlforecast.lag_transforms import RollingMean

    day = steps_a_day(table)
    model = MLForecast(
        learners(),
        table.index.freq,
        lags=sorted({1, 2, day, 2 * day, 7 * day}),
        lag_transforms={1: [RollingMean(max(day, 2)), RollingMean(7 * day)]},
    )
    times = pd.date_range(table.index[0], periods=len(table) + 2 * day, freq=table.index.freq)
    # As plain columns, since its `date_features` do not follow a direct model's horizon.
    future = table.reindex(times).assign(hour=times.hour, day=times.dayofweek, month=times.month)
    future = future.ffill().bfill().rename_axis("ds").reset_index()
    long = future[: len(table)].assign(unique_id=0)
    started = time.process_time()
    model.fit(long[long["ds"] < start], static_features=[], horizons=horizons)
    return model, future, time.process_time() - started


def direct(table, known, start):
    """mlforecast's forecasts at the gate, and the CPU seconds of its fit."""
    day, lead = steps_a_day(table), leads(table)
    horizons = np.unique(lead).tolist()
    model, future, seconds = direct_models(table, known, start, horizons)
    long = future[: len(table)].assign(unique_id=0)
    # Each day's history is a series of its own, so that one call makes all the forecasts.
    origins = np.unique((np.arange(len(table)) - lead)[table.index >= start])
    history = [long[at - 8 * day : at + 1].assign(unique_id=at) for at in origins]
    ahead = [future[at + 1 : at + 1 + horizons[-1]].assign(unique_id=at) for at in origins]
    found = model.predict(
        horizons[-1], new_df=pd.concat(history), X_df=pd.concat(ahead).drop(columns="y")
    )
    return found.set_index("ds").sort_index()[list(learners())], seconds


def pinball(found, actual):
    over = actual.to_numpy()[:, None] - np.sort(found.loc[actual.index].to_numpy())
    return float(np.mean(over * (np.array(LEVELS) - (over < 0))))


def compared(path, target, known, folder):
    """Our loss, mlforecast's and LightGBM's, and then our seconds and mlforecast's."""
    table = on_grid(path, target, known)
    own, seconds = ours(table, known, folder, gate=f"{GATE_HOUR}:00")
    with warnings.catch_warnings(action="ignore"):
        theirs, their_seconds = direct(table, known, own.index[0])
        plain = same_hour(table, known, own.index[0])
    losses = [pinball(found, table["y"][own.index]) for found in (own, theirs, plain)]
    return *losses, seconds, their_seconds


def named_horizons(data, name, folder):
    """Fitting each of the next 24 steps, on the first series of its kind."""
    pattern, target, known = SERIES[name]
    table = on_grid(min((data / name).glob(pattern)), target, known)
    own, seconds = ours(table, known, folder, horizons=HORIZONS)
    with warnings.catch_warnings(action="ignore"):
        their_seconds = direct_models(table, known, own.index[0], HORIZONS)[2]
    return speed(f"Fitting {len(HORIZONS)} named horizons, {name}", seconds, their_seconds, 2)


def speed(work, seconds, their_seconds, wanted):
    return Row(
        work,
        f"{figure(seconds)} s of CPU",
        f"mlforecast: {figure(their_seconds)} s",
        f"{figure(their_seconds / seconds)}× as fast",
        f"{wanted}× at least",
        their_seconds >= wanted * seconds,
    )


def rows(folder):
    if not (scenarios := os.environ.get("BENCH_SCENARIOS")):
        return
    data, ratios = Path(scenarios, "..", "data"), []
    for name, (pattern, target, known) in SERIES.items():
        files = sorted((data / name).glob(pattern))
        found = np.array([compared(path, target, known, folder) for path in files])
        own, theirs, plain, seconds, their_seconds = found.mean(axis=0)
        ratios += (these := (found[:, 0] / found[:, 1:3].min(axis=1)).tolist())
        yield Row(
            f"Pinball loss at a gate, {name}, {len(files)} series",
            f"{own:.4g}",
            f"mlforecast {theirs:.4g}, LightGBM {plain:.4g}",
            f"{min(these):.3f} to {max(these):.3f}× the better",
            "1.02× at most",
            max(these) <= 1.02,
        )
        yield speed(f"Fitting at a gate, {name}", seconds, their_seconds, 4)
    for name in ("bikes", "beijing"):
        yield named_horizons(data, name, folder)
    mean = fmean(ratios)
    yield Row(
        f"Pinball loss at a gate, all {len(ratios)} series",
        "",
        "",
        f"{mean:.3f}× the better",
        "0.97× at most",
        mean <= 0.97,
    )
