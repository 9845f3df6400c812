from peer.v1 import columns_pb2 as _columns_pb2
from peer.v1 import envelope_pb2 as _envelope_pb2
from peer.v1 import keyed_pb2 as _keyed_pb2
from peer.v1 import rows_pb2 as _rows_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_SETTLED: _ClassVar[Outcome]
    OUTCOME_DISPUTED: _ClassVar[Outcome]
    OUTCOME_LAPSED: _ClassVar[Outcome]
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_SETTLED: Outcome
OUTCOME_DISPUTED: Outcome
OUTCOME_LAPSED: Outcome

class CatalogRequest(_message.Message):
    __slots__ = ("samples",)
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    samples: bool
    def __init__(self, samples: bool = ...) -> None: ...

class Catalog(_message.Message):
    __slots__ = ("listings",)
    LISTINGS_FIELD_NUMBER: _ClassVar[int]
    listings: _containers.RepeatedCompositeFieldContainer[Listing]
    def __init__(self, listings: _Optional[_Iterable[_Union[Listing, _Mapping]]] = ...) -> None: ...

class Listing(_message.Message):
    __slots__ = ("name", "rows", "preview_epsilon", "for_sale", "column_listing", "row_listing", "table_listing", "coded_listing", "keyed_listing", "terms", "needs_approval", "edition", "live", "scopes", "longest_period", "description", "min_bonus", "require_firm", "currency", "due_days", "commission")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_EPSILON_FIELD_NUMBER: _ClassVar[int]
    FOR_SALE_FIELD_NUMBER: _ClassVar[int]
    COLUMN_LISTING_FIELD_NUMBER: _ClassVar[int]
    ROW_LISTING_FIELD_NUMBER: _ClassVar[int]
    TABLE_LISTING_FIELD_NUMBER: _ClassVar[int]
    CODED_LISTING_FIELD_NUMBER: _ClassVar[int]
    KEYED_LISTING_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    NEEDS_APPROVAL_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    SCOPES_FIELD_NUMBER: _ClassVar[int]
    LONGEST_PERIOD_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    MIN_BONUS_FIELD_NUMBER: _ClassVar[int]
    REQUIRE_FIRM_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    DUE_DAYS_FIELD_NUMBER: _ClassVar[int]
    COMMISSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    rows: int
    preview_epsilon: float
    for_sale: bool
    column_listing: _columns_pb2.ColumnListing
    row_listing: _rows_pb2.RowListing
    table_listing: _rows_pb2.TableListing
    coded_listing: _columns_pb2.ColumnListing
    keyed_listing: _keyed_pb2.KeyedListing
    terms: str
    needs_approval: bool
    edition: int
    live: bool
    scopes: bool
    longest_period: int
    description: str
    min_bonus: float
    require_firm: bool
    currency: str
    due_days: int
    commission: bool
    def __init__(self, name: _Optional[str] = ..., rows: _Optional[int] = ..., preview_epsilon: _Optional[float] = ..., for_sale: bool = ..., column_listing: _Optional[_Union[_columns_pb2.ColumnListing, _Mapping]] = ..., row_listing: _Optional[_Union[_rows_pb2.RowListing, _Mapping]] = ..., table_listing: _Optional[_Union[_rows_pb2.TableListing, _Mapping]] = ..., coded_listing: _Optional[_Union[_columns_pb2.ColumnListing, _Mapping]] = ..., keyed_listing: _Optional[_Union[_keyed_pb2.KeyedListing, _Mapping]] = ..., terms: _Optional[str] = ..., needs_approval: bool = ..., edition: _Optional[int] = ..., live: bool = ..., scopes: bool = ..., longest_period: _Optional[int] = ..., description: _Optional[str] = ..., min_bonus: _Optional[float] = ..., require_firm: bool = ..., currency: _Optional[str] = ..., due_days: _Optional[int] = ..., commission: bool = ...) -> None: ...

class Scope(_message.Message):
    __slots__ = ("published", "edges")
    PUBLISHED_FIELD_NUMBER: _ClassVar[int]
    EDGES_FIELD_NUMBER: _ClassVar[int]
    published: int
    edges: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, published: _Optional[int] = ..., edges: _Optional[_Iterable[int]] = ...) -> None: ...

class CountRequest(_message.Message):
    __slots__ = ("listing", "edition", "scope")
    LISTING_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    listing: str
    edition: int
    scope: Scope
    def __init__(self, listing: _Optional[str] = ..., edition: _Optional[int] = ..., scope: _Optional[_Union[Scope, _Mapping]] = ...) -> None: ...

class RecordCount(_message.Message):
    __slots__ = ("rows", "withdrawn")
    ROWS_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    rows: _containers.RepeatedScalarFieldContainer[int]
    withdrawn: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, rows: _Optional[_Iterable[int]] = ..., withdrawn: _Optional[_Iterable[int]] = ...) -> None: ...

class Query(_message.Message):
    __slots__ = ("listing", "columns", "rows", "keyed", "preview_epsilon", "edition", "terms_digest")
    LISTING_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    PREVIEW_EPSILON_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    TERMS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    listing: str
    columns: _columns_pb2.ColumnQuery
    rows: _rows_pb2.RowQuery
    keyed: _keyed_pb2.KeyedQuery
    preview_epsilon: float
    edition: int
    terms_digest: bytes
    def __init__(self, listing: _Optional[str] = ..., columns: _Optional[_Union[_columns_pb2.ColumnQuery, _Mapping]] = ..., rows: _Optional[_Union[_rows_pb2.RowQuery, _Mapping]] = ..., keyed: _Optional[_Union[_keyed_pb2.KeyedQuery, _Mapping]] = ..., preview_epsilon: _Optional[float] = ..., edition: _Optional[int] = ..., terms_digest: _Optional[bytes] = ...) -> None: ...

class MeasurementResponse(_message.Message):
    __slots__ = ("columns", "rows", "keyed")
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    columns: _columns_pb2.ColumnMeasurement
    rows: _rows_pb2.RowMeasurement
    keyed: _keyed_pb2.KeyedRecords
    def __init__(self, columns: _Optional[_Union[_columns_pb2.ColumnMeasurement, _Mapping]] = ..., rows: _Optional[_Union[_rows_pb2.RowMeasurement, _Mapping]] = ..., keyed: _Optional[_Union[_keyed_pb2.KeyedRecords, _Mapping]] = ...) -> None: ...

class PriceOffer(_message.Message):
    __slots__ = ("listing", "epsilon", "price", "bonus_rate", "max_sellers", "expected_sellers", "rows", "terms_digest", "edition", "live", "scope", "currency", "due_days")
    LISTING_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    PRICE_FIELD_NUMBER: _ClassVar[int]
    BONUS_RATE_FIELD_NUMBER: _ClassVar[int]
    MAX_SELLERS_FIELD_NUMBER: _ClassVar[int]
    EXPECTED_SELLERS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TERMS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    EDITION_FIELD_NUMBER: _ClassVar[int]
    LIVE_FIELD_NUMBER: _ClassVar[int]
    SCOPE_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    DUE_DAYS_FIELD_NUMBER: _ClassVar[int]
    listing: str
    epsilon: float
    price: int
    bonus_rate: float
    max_sellers: int
    expected_sellers: float
    rows: int
    terms_digest: bytes
    edition: int
    live: LiveTerms
    scope: Scope
    currency: str
    due_days: int
    def __init__(self, listing: _Optional[str] = ..., epsilon: _Optional[float] = ..., price: _Optional[int] = ..., bonus_rate: _Optional[float] = ..., max_sellers: _Optional[int] = ..., expected_sellers: _Optional[float] = ..., rows: _Optional[int] = ..., terms_digest: _Optional[bytes] = ..., edition: _Optional[int] = ..., live: _Optional[_Union[LiveTerms, _Mapping]] = ..., scope: _Optional[_Union[Scope, _Mapping]] = ..., currency: _Optional[str] = ..., due_days: _Optional[int] = ...) -> None: ...

class LiveTerms(_message.Message):
    __slots__ = ("after", "through")
    AFTER_FIELD_NUMBER: _ClassVar[int]
    THROUGH_FIELD_NUMBER: _ClassVar[int]
    after: int
    through: int
    def __init__(self, after: _Optional[int] = ..., through: _Optional[int] = ...) -> None: ...

class OfferAnswer(_message.Message):
    __slots__ = ("accepted", "floor")
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    accepted: bool
    floor: int
    def __init__(self, accepted: bool = ..., floor: _Optional[int] = ...) -> None: ...

class CommitmentRequest(_message.Message):
    __slots__ = ("offer_id",)
    OFFER_ID_FIELD_NUMBER: _ClassVar[int]
    offer_id: bytes
    def __init__(self, offer_id: _Optional[bytes] = ...) -> None: ...

class Commitment(_message.Message):
    __slots__ = ("listing", "offer", "blocks")
    LISTING_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    listing: Listing
    offer: PriceOffer
    blocks: _containers.RepeatedCompositeFieldContainer[Block]
    def __init__(self, listing: _Optional[_Union[Listing, _Mapping]] = ..., offer: _Optional[_Union[PriceOffer, _Mapping]] = ..., blocks: _Optional[_Iterable[_Union[Block, _Mapping]]] = ...) -> None: ...

class Block(_message.Message):
    __slots__ = ("start", "end", "rows", "digest")
    START_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    start: int
    end: int
    rows: int
    digest: bytes
    def __init__(self, start: _Optional[int] = ..., end: _Optional[int] = ..., rows: _Optional[int] = ..., digest: _Optional[bytes] = ...) -> None: ...

class Contract(_message.Message):
    __slots__ = ("offer_id", "offer", "nonce", "commitment", "firm", "floor", "pledge", "commission")
    OFFER_ID_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    FIRM_FIELD_NUMBER: _ClassVar[int]
    FLOOR_FIELD_NUMBER: _ClassVar[int]
    PLEDGE_FIELD_NUMBER: _ClassVar[int]
    COMMISSION_FIELD_NUMBER: _ClassVar[int]
    offer_id: bytes
    offer: PriceOffer
    nonce: bytes
    commitment: _envelope_pb2.Signed
    firm: bool
    floor: int
    pledge: bytes
    commission: Commission
    def __init__(self, offer_id: _Optional[bytes] = ..., offer: _Optional[_Union[PriceOffer, _Mapping]] = ..., nonce: _Optional[bytes] = ..., commitment: _Optional[_Union[_envelope_pb2.Signed, _Mapping]] = ..., firm: bool = ..., floor: _Optional[int] = ..., pledge: _Optional[bytes] = ..., commission: _Optional[_Union[Commission, _Mapping]] = ...) -> None: ...

class Commission(_message.Message):
    __slots__ = ("labels_digest", "epsilon")
    LABELS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    EPSILON_FIELD_NUMBER: _ClassVar[int]
    labels_digest: bytes
    epsilon: float
    def __init__(self, labels_digest: _Optional[bytes] = ..., epsilon: _Optional[float] = ...) -> None: ...

class Labels(_message.Message):
    __slots__ = ("deal", "table")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    TABLE_FIELD_NUMBER: _ClassVar[int]
    deal: str
    table: _keyed_pb2.LabelTable
    def __init__(self, deal: _Optional[str] = ..., table: _Optional[_Union[_keyed_pb2.LabelTable, _Mapping]] = ...) -> None: ...

class LabelsReceived(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Pledge(_message.Message):
    __slots__ = ("salt", "value", "budget", "settings_digest", "data_digest")
    SALT_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_DIGEST_FIELD_NUMBER: _ClassVar[int]
    salt: bytes
    value: int
    budget: int
    settings_digest: bytes
    data_digest: bytes
    def __init__(self, salt: _Optional[bytes] = ..., value: _Optional[int] = ..., budget: _Optional[int] = ..., settings_digest: _Optional[bytes] = ..., data_digest: _Optional[bytes] = ...) -> None: ...

class Reckoning(_message.Message):
    __slots__ = ("pledge", "gain", "gain_error", "share", "weight", "prices", "samples", "elsewhere", "shapley", "release")
    PLEDGE_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    GAIN_ERROR_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    PRICES_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    ELSEWHERE_FIELD_NUMBER: _ClassVar[int]
    SHAPLEY_FIELD_NUMBER: _ClassVar[int]
    RELEASE_FIELD_NUMBER: _ClassVar[int]
    pledge: bytes
    gain: float
    gain_error: float
    share: float
    weight: float
    prices: int
    samples: int
    elsewhere: int
    shapley: float
    release: str
    def __init__(self, pledge: _Optional[bytes] = ..., gain: _Optional[float] = ..., gain_error: _Optional[float] = ..., share: _Optional[float] = ..., weight: _Optional[float] = ..., prices: _Optional[int] = ..., samples: _Optional[int] = ..., elsewhere: _Optional[int] = ..., shapley: _Optional[float] = ..., release: _Optional[str] = ...) -> None: ...

class Acceptance(_message.Message):
    __slots__ = ("deal", "held", "commitment")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    COMMITMENT_FIELD_NUMBER: _ClassVar[int]
    deal: str
    held: _containers.RepeatedScalarFieldContainer[int]
    commitment: Commitment
    def __init__(self, deal: _Optional[str] = ..., held: _Optional[_Iterable[int]] = ..., commitment: _Optional[_Union[Commitment, _Mapping]] = ...) -> None: ...

class DeliveryRequest(_message.Message):
    __slots__ = ("deal", "first_chunk")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    FIRST_CHUNK_FIELD_NUMBER: _ClassVar[int]
    deal: str
    first_chunk: int
    def __init__(self, deal: _Optional[str] = ..., first_chunk: _Optional[int] = ...) -> None: ...

class Chunk(_message.Message):
    __slots__ = ("deal", "index", "last", "columns", "rows", "keyed", "block", "salt")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    KEYED_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    deal: str
    index: int
    last: bool
    columns: _columns_pb2.ColumnChunk
    rows: _rows_pb2.RowChunk
    keyed: _keyed_pb2.KeyedRecords
    block: bytes
    salt: bytes
    def __init__(self, deal: _Optional[str] = ..., index: _Optional[int] = ..., last: bool = ..., columns: _Optional[_Union[_columns_pb2.ColumnChunk, _Mapping]] = ..., rows: _Optional[_Union[_rows_pb2.RowChunk, _Mapping]] = ..., keyed: _Optional[_Union[_keyed_pb2.KeyedRecords, _Mapping]] = ..., block: _Optional[bytes] = ..., salt: _Optional[bytes] = ...) -> None: ...

class Settlement(_message.Message):
    __slots__ = ("deal", "outcome", "amount", "shapley", "complaint", "ticks", "counted", "proof", "reckoning", "reckoning_digest")
    DEAL_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    AMOUNT_FIELD_NUMBER: _ClassVar[int]
    SHAPLEY_FIELD_NUMBER: _ClassVar[int]
    COMPLAINT_FIELD_NUMBER: _ClassVar[int]
    TICKS_FIELD_NUMBER: _ClassVar[int]
    COUNTED_FIELD_NUMBER: _ClassVar[int]
    PROOF_FIELD_NUMBER: _ClassVar[int]
    RECKONING_FIELD_NUMBER: _ClassVar[int]
    RECKONING_DIGEST_FIELD_NUMBER: _ClassVar[int]
    deal: str
    outcome: Outcome
    amount: int
    shapley: float
    complaint: str
    ticks: int
    counted: _containers.RepeatedScalarFieldContainer[int]
    proof: _containers.RepeatedCompositeFieldContainer[_envelope_pb2.Signed]
    reckoning: Reckoning
    reckoning_digest: bytes
    def __init__(self, deal: _Optional[str] = ..., outcome: _Optional[_Union[Outcome, str]] = ..., amount: _Optional[int] = ..., shapley: _Optional[float] = ..., complaint: _Optional[str] = ..., ticks: _Optional[int] = ..., counted: _Optional[_Iterable[int]] = ..., proof: _Optional[_Iterable[_Union[_envelope_pb2.Signed, _Mapping]]] = ..., reckoning: _Optional[_Union[Reckoning, _Mapping]] = ..., reckoning_digest: _Optional[bytes] = ...) -> None: ...

class Countersignature(_message.Message):
    __slots__ = ("settlement_digest",)
    SETTLEMENT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    settlement_digest: bytes
    def __init__(self, settlement_digest: _Optional[bytes] = ...) -> None: ...

class Receipt(_message.Message):
    __slots__ = ("learner", "seller", "contract", "acceptance", "settlement", "countersignature")
    LEARNER_FIELD_NUMBER: _ClassVar[int]
    SELLER_FIELD_NUMBER: _ClassVar[int]
    CONTRACT_FIELD_NUMBER: _ClassVar[int]
    ACCEPTANCE_FIELD_NUMBER: _ClassVar[int]
    SETTLEMENT_FIELD_NUMBER: _ClassVar[int]
    COUNTERSIGNATURE_FIELD_NUMBER: _ClassVar[int]
    learner: _envelope_pb2.SignedCard
    seller: _envelope_pb2.SignedCard
    contract: _envelope_pb2.Signed
    acceptance: _envelope_pb2.Signed
    settlement: _envelope_pb2.Signed
    countersignature: _envelope_pb2.Signed
    def __init__(self, learner: _Optional[_Union[_envelope_pb2.SignedCard, _Mapping]] = ..., seller: _Optional[_Union[_envelope_pb2.SignedCard, _Mapping]] = ..., contract: _Optional[_Union[_envelope_pb2.Signed, _Mapping]] = ..., acceptance: _Optional[_Union[_envelope_pb2.Signed, _Mapping]] = ..., settlement: _Optional[_Union[_envelope_pb2.Signed, _Mapping]] = ..., countersignature: _Optional[_Union[_envelope_pb2.Signed, _Mapping]] = ...) -> None: ...

class Transcript(_message.Message):
    __slots__ = ("learner", "seller", "messages")
    LEARNER_FIELD_NUMBER: _ClassVar[int]
    SELLER_FIELD_NUMBER: _ClassVar[int]
    MESSAGES_FIELD_NUMBER: _ClassVar[int]
    learner: _envelope_pb2.SignedCard
    seller: _envelope_pb2.SignedCard
    messages: _containers.RepeatedCompositeFieldContainer[_envelope_pb2.Signed]
    def __init__(self, learner: _Optional[_Union[_envelope_pb2.SignedCard, _Mapping]] = ..., seller: _Optional[_Union[_envelope_pb2.SignedCard, _Mapping]] = ..., messages: _Optional[_Iterable[_Union[_envelope_pb2.Signed, _Mapping]]] = ...) -> None: ...
