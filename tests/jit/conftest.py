import pytest


@pytest.fixture(autouse=True)
def _as_users_have_it(standard_promotion, x64, by_row):
    """Comparisons are in float64, and short tables go by row."""
