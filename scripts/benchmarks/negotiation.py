"""How near the negotiation comes to the full-information optimum, and how its cost grows.

Run from the repository's root: python -m scripts.benchmarks.negotiation
"""

import argparse
import time

import numpy as np

from tests.game import markets


def quality(name, seeds, mechanism):
    shares, rounds, calls, seconds = [], [], [], []
    for seed in seeds:
        market = markets.GENERATORS[name](seed)
        best, _ = market.optimum()
        start = time.process_time()
        played, _, surplus = market.play(seed, mechanism)
        seconds.append(time.process_time() - start)
        rounds.append(len(played))
        calls.append(market.gain.calls)
        if best:
            shares.append(surplus / best)
    print(
        f"| {name} | {len(shares)} | {np.mean(shares):.1%} | {np.quantile(shares, 0.05):.1%} "
        f"| {min(shares):.1%} | {np.mean(rounds):.1f} | {np.mean(calls):.0f} "
        f"| {np.mean(seconds):.2f} |",
        flush=True,
    )


def top_ups(change, seeds):
    """The share of the best surplus, and how often no deal is found: afresh, then remembering."""
    cells = []
    for remembers in (False, True):
        played = (markets.top_up(seed, change, remembers=remembers) for seed in seeds)
        shares = [market.play()[2] / best for market in played if (best := market.optimum()[0])]
        cells += [f"{np.mean(shares):.1%}", f"{shares.count(0)} of {len(shares)}"]
    print(f"| {change} | {' | '.join(cells)} |", flush=True)


def growth(sellers, mechanism):
    market = markets.mixed(0, sellers)
    start = time.process_time()
    played, choice, _ = market.play(0, mechanism)
    print(
        f"| {sellers} | {len(played)} | {len(choice.sellers)} | {market.gain.calls} "
        f"| {time.process_time() - start:.2f} |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("generators", nargs="*", default=list(markets.GENERATORS))
    parser.add_argument("--markets", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--mechanism", choices=["default", "paper"], default="default")
    parser.add_argument("--sellers", type=int, nargs="*", default=[10, 100, 1000])
    parser.add_argument("--top-ups", action="store_true", help="measure only repeated purchases")
    args = parser.parse_args()
    if args.top_ups:
        print("| Sellers have | Afresh | No deal | Remembering | No deal |")
        for change in markets.CHANGES:
            top_ups(change, range(args.first_seed, args.first_seed + args.markets))
        return
    print("| Markets | Count | Mean | 5th percentile | Worst | Rounds | Gains asked | CPU s |")
    for name in args.generators:
        quality(name, range(args.first_seed, args.first_seed + args.markets), args.mechanism)
    print("\n| Sellers | Rounds | Bought | Gains asked | CPU s |")
    for sellers in args.sellers:
        growth(sellers, args.mechanism)


if __name__ == "__main__":
    main()
