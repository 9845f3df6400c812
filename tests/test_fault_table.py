"""The fault tables still fit the code and the tests. `scripts/faults.py` tries the faults."""

from dataclasses import replace

import pytest

from scripts import faults

FAULTS = faults.load()


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_fault_has_one_place_and_its_tests_exist(fault):
    path, faulty = fault.applied()
    assert faulty != (faults.ROOT / path).read_text("utf-8")
    assert fault.test_ids()
    assert [other.name for other in FAULTS].count(fault.name) == 1


@pytest.mark.parametrize("old", ["text that no module holds", "import math"])
def test_text_that_is_gone_or_repeated_is_refused(old):
    with pytest.raises(faults.TrialError, match="not once"):
        replace(FAULTS[0], old=old).applied()
