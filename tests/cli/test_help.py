import re

import pytest
from click.testing import CliRunner

from peer.cli.buying import buy
from peer.cli.selling import publish


@pytest.mark.parametrize(
    ("command", "common", "rare"),
    [(buy, "--budget", "--mechanism"), (publish, "--price", "--gamma")],
)
def test_help_has_every_flag_once_and_the_common_ones_first(command, common, rare):
    shown = CliRunner().invoke(command, ["--help"]).output.split("\nOptions:")[1]
    first, *_, papers, _, _ = re.split(r"\n\S.*:\n", shown)
    assert (common in first, rare in papers) == (True, True)
    flags = [flag for option in command.params for flag in option.opts if flag.startswith("--")]
    assert sorted(re.findall(r"^  (?:-\w, )?(--[\w-]+)", shown, re.M)) == sorted({*flags, "--help"})
