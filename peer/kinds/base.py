"""What the market needs from a kind of listing."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from peer import ladder
from peer.base.errors import InputError
from peer.home.holdings import Delivery, Holding, Unsettled
from peer.home.settings import KindName, LearnerSettings, SellerSettings
from peer.protocol.scopes import Spans
from peer.v1 import market_pb2 as pb

if TYPE_CHECKING:
    from peer.base.types import Keys, Table
    from peer.home.home import Home
    from peer.kinds.buying import Task
    from peer.kinds.selling import Block, Blocks, Draft, Stock
    from peer.protocol.commitments import Due, Rung
    from peer.v1.keyed_pb2 import LabelTable


class Kind(ABC):
    """Each method imports its code when it is called, so a seller loads none of a learner's."""

    name: KindName
    arms: tuple[str, ...]  # of Listing.kind
    has_times: bool  # whether its records' keys are times
    has_editions = False  # whether a later draw takes the place of the one before
    delta: float  # of its privacy guarantee, at most
    sold_as: str  # what a learner gets, for the seller
    score_means: str  # a sentence on a survey's score
    sample_share = 0.3  # the most of a listing, in rows times ε, that counts as a sample
    exports_table: bool  # or else arrays of many shapes

    # The seller's half

    @abstractmethod
    def draft(
        self,
        settings: SellerSettings,
        top_rung: float,
        blocks: Blocks,
        not_before: int | None = None,
    ) -> Draft:
        """Records from before `not_before` may have been drawn elsewhere, and are left alone."""

    @abstractmethod
    def stock(
        self, blocks: Blocks, settings: SellerSettings, preview_rung: float, withdrawn: Spans
    ) -> Stock: ...

    def commissioned(self, settings: SellerSettings, offered: Block, labels: LabelTable) -> Draft:
        """A score at the cap, for a listing that takes commissions and whose block is `offered`."""
        raise InputError(f"a listing of {self.name} takes no commission")

    def shortened(self, chunk: pb.Chunk) -> pb.Chunk:
        """A stock's chunk in its shortest form, which only a learner that buys scopes can read."""
        return chunk

    # What anyone can tell from the signed messages. A broken one raises ProtocolError.

    @abstractmethod
    def draw_of(self, listing: pb.Listing) -> bytes:
        """What stays the same in a listing for as long as its draw does."""

    @abstractmethod
    def span(self, listing: pb.Listing) -> Spans:
        """A range that holds every record's key."""

    def has_changes(self, listing: pb.Listing) -> bool:
        """Whether its later editions hold only what has changed, and so need the earlier ones."""
        return False

    def on_sale(self, listing: pb.Listing) -> int:
        """The records that one learner may want: all but those of earlier editions."""
        return listing.rows

    @abstractmethod
    def delivery_bytes(self, listing: pb.Listing, rows: int) -> int:
        """The most data in a delivery of so many records."""

    @abstractmethod
    def keys(self, delivery: Delivery) -> tuple[Keys, int]:
        """The keys that a whole delivery holds, and how many records each stands for."""

    @abstractmethod
    def check_block(self, listing: pb.Listing, epsilon: float, due: Due, chunk: pb.Chunk) -> None:
        """Raise unless a chunk has the form of the block that is due."""

    def contradiction(
        self, listing: pb.Listing, place: int, lower: Rung, higher: Rung
    ) -> str | None:
        """Why two rungs' chunks at one place cannot be of one draw, or None."""
        return None

    def least_rung(self, listing: pb.Listing) -> float:
        """The ε within which the listing itself is, which any trusted peer may read."""
        return ladder.LADDER[0]

    def delta_of(self, block: Block) -> float:
        """That of one draw, at most."""
        return self.delta

    def sample_rung(self, epsilon: float) -> float:
        """The rung of the sample that comes before a firm contract at `epsilon`."""
        return epsilon

    # The learner's half

    @abstractmethod
    def task(self, settings: LearnerSettings, seed: int) -> Task[Any]: ...

    def unsettled(self, home: Home) -> Unsettled:
        """What open contracts have brought so far, which every model reads too."""
        return {}

    def current(self, holding: Holding) -> list[Delivery]:
        """Its deliveries of the listing's present draw."""
        draw = self.draw_of(holding.listing)
        return [each for each in holding.deliveries if self.draw_of(each.listing) == draw]

    def model(self, folder: Path) -> Predictor:
        """What `Training.save` stored in the folder."""
        from peer.models import stored

        import_module(f"peer.kinds.{self.name}.model")  # which declares the stored classes
        model: Predictor = stored.read(folder, self.name)
        return model

    def predict(
        self, folder: Path, settings: LearnerSettings, grown: Mapping[str, Holding]
    ) -> Table:
        return self.model(folder).reading(grown).predict(settings)

    def export(self, folder: Path, grown: Mapping[str, Holding]) -> Table:
        return self.model(folder).export(grown)


class Predictor(ABC):
    """A stored model. It needs no network, and no file but the one that it is asked about."""

    def reading(self, holdings: Mapping[str, Holding]) -> Self:
        """The same model, with any records of its listings that were bought since."""
        return self

    @abstractmethod
    def predict(self, settings: LearnerSettings) -> Table: ...

    @abstractmethod
    def export(self, grown: Mapping[str, Holding]) -> Table:
        """What it was trained on, with the holdings that have `grown` since in place of its own."""
