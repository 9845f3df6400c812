"""Every limit on size, count and time that a peer enforces, with its unit."""

MICROS_PER_SECOND = 1_000_000
MICROS_PER_DAY = 86_400 * MICROS_PER_SECOND

MAX_MESSAGE_BYTES = 16 * 2**20
MAX_CHUNK_BYTES = 2**20
MAX_DELIVERY_BYTES = 2**30
CHUNK_OVERHEAD_BYTES = 1_024  # all of a signed chunk but its data
MAX_RECORD_BYTES = 16 * 2**10  # a signed message that a ledger keeps, less those that it quotes
MAX_QUOTED_BYTES = 3 * 2**20  # a contract's commitment, or a settlement's proof
MAX_PROOF_MESSAGES = 3
MAX_SPANS = 256  # in a scope
MAX_BLOCKS = 2_048  # in a commitment
SALT_BYTES = 16
LABEL_SLOTS = 2**20  # in a commission's labels
MAX_NAME_CHARS = 64
MAX_TEXT_CHARS = 2_000
MAX_NONCE_BYTES = 32
MAX_TERMS_CHARS = 20_000
TERMS_DIGEST_CHARS = 16  # the fewest that name some terms
MAX_MONEY_MINOR = 10**14

MAX_LISTINGS = 64
MAX_COLUMNS = 16
MAX_SERIES_ROWS = 20_000_000
MAX_LAGS = 256
MAX_ORIGINS = 1_000  # of a backtest, each of which fits the models anew
MAX_DIMENSION = 4_096
MAX_DIRECTIONS = 512
MAX_CLASSES = 1_000

TIMEOUT_SECONDS = 10  # for each answer, unless the learner sets another
MAX_TIMEOUT_SECONDS = 3_600
MAX_CLOCK_SKEW_SECONDS = 300
OFFER_LIFETIME_SECONDS = 3_600
SETTLE_WITHIN_SECONDS = 86_400
# Live rows that a learner may leave unpaid, beyond the half that may have come late.
UNCOUNTED_ROWS_A_DEAL, UNCOUNTED_ROWS_FORGIVEN = 3, 24  # the latter over all of its deals

# A client may ping this often; a server tolerates pings twice as often.
KEEPALIVE_SECONDS = 20
KEEPALIVE_TIMEOUT_SECONDS = 10

SERVER_THREADS = 256
SERVER_STREAMS = 192  # for all callers together; the other threads stay free for short calls
# For each caller. Streams count as calls too.
MAX_OPEN_CALLS = 24
MAX_OPEN_STREAMS = 16
MAX_LARGE_REQUESTS = 2  # in memory at once, each over MAX_CHUNK_BYTES; the others wait, unread
MAX_CALLS_PER_SECOND = 2_000
OFFERS_PER_DAY = 200
DELIVER_WITHIN_SECONDS = 7 * 86_400
MAX_CHUNKS = 65_536
LEARNER_THREADS = 128
# For all of one seller's measurements together, however many listings it has.
MAX_INTERVIEW_BYTES = 256 * 2**20
INTERVIEW_TIMEOUTS = 6

MAX_PERIOD_DAYS = 366
MAX_ROWS_AT_ONCE = 10_000  # in one message of a live market
MAX_LIVE_VALUE = 1e50  # the harm that a seller did is judged by fourth powers
MAX_VALUES_PER_TICK = 4_096  # from one listing, whose step may be finer than the learner's
# A mistyped year would stop a live series for good, since only later rows are taken.
MAX_LEAP_SECONDS = 2 * 86_400  # past both the clock and the newest row's next step
KEPT_TICKS = 100_000
