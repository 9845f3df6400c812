"""The charts of a seller's releases and of what it is owed."""

from matplotlib.figure import Figure

from peer.base.money import to_major
from peer.base.text import counted
from peer.report import drawing
from peer.report.drawing import BLUE, GREY, MOST_ROWS, RED, SKY, chart, label
from peer.report.selling import Account, Release
from peer.report.wording import epsilon, money


@chart
def exposure(account: Account) -> tuple[Figure, str]:
    highest: dict[tuple[str, bool], Release] = {}
    for release in sorted(account.releases, key=lambda r: (-r.epsilon, not r.sold)):
        highest.setdefault((release.peer_id, release.sold), release)
    shown = list(highest.values())[:MOST_ROWS]
    parts = {
        name: ([release.epsilon * (release.sold == sold) for release in shown], colour)
        for name, sold, colour in (("Sale", True, BLUE), ("Free preview", False, GREY))
    }
    figure = drawing.bars(
        [label(release.peer) for release in shown],
        parts,
        [f"ε = {epsilon(release.epsilon)}" for release in shown],
    )
    rest = f" The top {MOST_ROWS} are drawn." * (len(highest) > MOST_ROWS)
    return figure, f"The highest is ε = {epsilon(shown[0].epsilon)}, to {shown[0].peer}.{rest}"


@chart
def debts(account: Account) -> tuple[Figure, str]:
    shown = account.debts[:MOST_ROWS]
    parts = {
        name: ([to_major(getattr(debt, part)) for debt in shown], colour)
        for name, part, colour in (
            ("Price", "prices", BLUE),
            ("Bonus", "bonuses", SKY),
            ("Not yet final", "unsettled", GREY),
            ("Disputed", "disputed", RED),
        )
        if account.total(part) or part == "prices"
    }
    ends = [
        money(to_major(debt.owed)) + f" (+{money(to_major(debt.disputed))})" * bool(debt.disputed)
        for debt in shown
    ]
    figure = drawing.bars([label(debt.peer) for debt in shown], parts, ends)
    words = f"{money(account.total('owed'))} is owed by {counted(len(account.debts), 'learner')}."
    if disputed := account.total("disputed"):
        words += f" A further {money(disputed)}, in brackets, is disputed."
    return figure, words + f" The top {MOST_ROWS} are drawn." * (len(account.debts) > MOST_ROWS)
