import math

import pytest

from shoal.api.formats import format_among, format_number


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        ([0.123456, 0.5, 0.5], ["0.1235", "0.5", "0.5"]),
        ([0.123456, 0.123461], ["0.123456", "0.123461"]),
        ([1234.2, 1234.4], ["1,234.2", "1,234.4"]),
        ([0.3, 0.1 + 0.2], ["0.29999999999999999", "0.30000000000000004"]),
        ([math.nan, math.nan, -math.inf, 2 / 3], ["NaN", "NaN", "-inf", "0.6667"]),
    ],
)
def test_numbers_get_the_digits_that_tell_them_apart(values, shown):
    assert list(map(format_among(values), values)) == shown


def test_a_score_short_of_one_is_never_shown_as_one():
    assert [format_number(value) for value in (0.999996, 1.0, 1.00001)] == ["0.999996", "1", "1"]
