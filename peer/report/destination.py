"""Where a page goes. Checking it is cheap, so that it can come before a purchase."""

import tempfile
from pathlib import Path

from peer.base.errors import InputError
from peer.base.files import writing

_SUFFIXES = (".html", ".htm")


def check(path: Path) -> None:
    # The suffix keeps `peer buy --report data.csv` from writing over the data.
    if path.suffix.lower() not in _SUFFIXES:
        raise InputError(f"{path} is not the name of a web page; end it with .html")
    with writing(path):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file; name another for the report")
        tempfile.TemporaryFile(dir=next(at for at in path.parents if at.exists())).close()
