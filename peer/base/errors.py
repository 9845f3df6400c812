"""The errors that peermarket raises on purpose. Each reads as one line: cause, then remedy."""


class PeerError(Exception):
    """Base of every expected failure. The command line prints it without a traceback."""


class InputError(PeerError, ValueError):
    """The user's own file, setting or call is wrong."""


class ColumnWarning(UserWarning):
    """A column of new rows does not read as it did in training."""


class ProtocolError(PeerError):
    """Another peer sent something that breaks the protocol."""


class UnreachableError(PeerError):
    """Another peer did not answer in time."""


class AwaitingApprovalError(PeerError):
    """A purchase is on hold until a seller's operator approves its contract."""


class BudgetError(PeerError):
    """Signing would pass the peer's `monthly_budget`."""


class StorageError(PeerError):
    """The home cannot be read or written as it must be."""


class UnwritableError(StorageError):
    """The disk is full, or will not be written to. What is on it may be sound."""


class VerificationError(PeerError):
    """A card, receipt or ledger is not what its signers signed."""


def explained(error: Exception) -> str:
    """The line for a failure that is no fault of the program. A lack of memory brings none."""
    if isinstance(error, MemoryError):
        return "it ran out of memory; give it more, or fewer rows or columns"
    return str(error)
