import pytest

from scripts import subscription_year


@pytest.mark.slow
def test_seven_weeks_of_the_simulated_year_meet_its_bounds(tmp_path):
    found = subscription_year.run(tmp_path, length=50, every=6, kills=3, timed=False)
    assert [finding for finding, holds in found.items() if not holds] == []
