"""The log, on standard error."""

import logging


def start(*, verbose: bool) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger = logging.getLogger("peer")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO if verbose else logging.WARNING)
