"""What a purchase's contracts commit the learner to: its value, budget, settings and data."""

import hmac
import json
from dataclasses import dataclass

from peer.base import limits, money
from peer.home.events import Began
from peer.home.home import Home
from peer.v1 import market_pb2 as pb

# Where the file lies, and how long to wait, change no figure.
_UNPLEDGED = ("data", "timeout")


@dataclass(frozen=True)
class Pledged:
    """What an auditor is shown. The secret keeps a seller from guessing at the digests."""

    secret: str
    settings: str  # as JSON
    data_digest: str

    def message(self) -> bytes:
        def keyed(text: str) -> bytes:
            return hmac.digest(self.secret.encode(), text.encode(), "sha256")

        settings = json.loads(self.settings)
        return pb.Pledge(
            salt=keyed("salt")[: limits.SALT_BYTES],
            value=money.to_minor(settings["value"]),
            budget=money.to_minor(settings["budget"]),
            settings_digest=keyed(self.settings),
            data_digest=keyed(self.data_digest),
        ).SerializeToString()


def of(home: Home, purchase: str) -> Pledged:
    """From the entry as it was written, so that it is the same under every later release."""
    facts = Began.read(home.ledger, subject=purchase, limit=1)[0].entry.facts
    settings = {key: value for key, value in facts["settings"].items() if key not in _UNPLEDGED}
    secret = hmac.digest(facts["seed"].encode(), b"pledge", "sha256").hex()
    return Pledged(secret, json.dumps(settings, sort_keys=True), facts["data_digest"])
