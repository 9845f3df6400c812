"""Running every rule against one seller, and leaving no deal open.

A rule is a public function with a docstring, which is its line in the report. A module's rules are
tried in the order in which they are written.
"""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from types import ModuleType
from typing import Literal

from peer.base import money
from peer.base.errors import InputError, PeerError, ProtocolError
from peer.base.files import exclusive
from peer.base.text import plain
from peer.conformance import arms, commission_rules, deal_rules, offer_rules, wire_rules
from peer.conformance.probe import OBSTACLES, Probe
from peer.conformance.trial import SkipError, Trial, TrialOptions
from peer.home.home import Home
from peer.protocol.cards import Card
from peer.protocol.envelope import RefusalError

Rule = Callable[[Trial], object]
Verdict = Literal["passed", "failed", "skipped"]


def rules_in(module: ModuleType) -> list[Rule]:
    public = (each for name, each in vars(module).items() if not name.startswith("_"))
    own = (each for each in public if getattr(each, "__module__", "") == module.__name__)
    return [each for each in own if each.__doc__]


RULES = [*rules_in(wire_rules), *rules_in(offer_rules), *rules_in(deal_rules)]


@dataclass(frozen=True)
class RuleResult:
    rule: str
    statement: str
    verdict: Verdict
    detail: str = ""


@dataclass(frozen=True)
class Report:
    findings: list[RuleResult]
    paid: float  # major units
    open_deals: list[str]
    unsigned_terms: str = ""  # terms of use that kept it from making deals


def cost(options: TrialOptions) -> str:
    # One for each size that is tried, one for the paid deal, three with a scope and a commission.
    answers = max(len(arm.prefixes) for arm in arms.ARMS.values()) + 5
    return (
        f"This costs the seller up to {answers} answers to offers, and up to four small deals at "
        "the ε of its free preview. One lapses. One is delivered, and you will owe "
        f"{money.to_major(options.price):,.2f} for it. Two take the same records again for "
        "nothing. A commission, if it takes any, lapses unapproved. Nothing is disputed."
    )


def run(
    home: Home,
    seller: Card,
    options: TrialOptions,
    timeout: float,
    show: Callable[[RuleResult], None],
) -> Report:
    """Try each rule in turn, and `show` each finding as it comes."""
    if not seller.address:
        raise InputError(f"{seller.name}'s card has no address; ask it for one that has")
    if seller.id == home.identity.id:
        raise InputError("a peer cannot deal with itself; run this from another --home")
    complaint = f"a purchase is under way in {home.path}; wait for it to end"
    with (
        exclusive(home.path / "learner.lock", complaint),
        closing(Probe(home.identity, seller, timeout)) as probe,
    ):
        try:
            trial = Trial(home, probe, options)
        except ProtocolError as error:  # nothing more that it says can be believed
            show(finding := _finding(wire_rules.replies, "failed", str(error)))
            return Report([finding], 0, [])
        home.trust.remember(seller)
        findings = []
        try:
            on_commission = rules_in(commission_rules) if trial.on_commission else ()
            for rule in (*on_commission, *RULES):
                findings.append(_try(rule, trial))
                show(findings[-1])
        finally:
            deals = trial.close_deals()
    paid = money.to_major(sum(deal.settlement.amount for deal in deals))
    still_open = [deal.id for deal in deals if not deal.is_closed]
    return Report(findings, paid, still_open, trial.unsigned_terms)


def _try(rule: Rule, trial: Trial) -> RuleResult:
    try:
        rule(trial)
    except SkipError as skip:
        return _finding(rule, "skipped", str(skip))
    except PeerError as error:
        hindered = isinstance(error, RefusalError) and error.reason in OBSTACLES
        return _finding(rule, "skipped" if hindered else "failed", str(error))
    return _finding(rule, "passed")


def _finding(rule: Rule, verdict: Verdict, detail: str = "") -> RuleResult:
    return RuleResult(rule.__name__.replace("_", "-"), rule.__doc__ or "", verdict, plain(detail))
