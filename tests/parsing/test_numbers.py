import math

import pytest

from sidecar.parsing.numbers import read_logged_number, read_number


@pytest.mark.parametrize(
    ("text", "value"),
    {
        "0.25": 0.25,
        " 1e-3 ": 0.001,
        "\u22120,5": -0.5,
        "1.234,5": 1234.5,
        "1,234.5": 1234.5,
        "1 234": 1234,
        "2.5K": 2500,
        "50/200": 50,
        "tensor(0.5, device='cuda:0')": 0.5,
        "[0.5]": 0.5,
        "-1.#INF00": -math.inf,
        "infxxx": math.inf,
    }.items(),
)
def test_numbers_are_read_as_programs_and_people_write_them(text, value):
    assert read_number(text) == value


@pytest.mark.parametrize("text", ["nan", "-nan(ind)", "1.#QNAN0", "-1.#IND", "nanxxx", ".nan", "tensor(nan)"])
def test_each_spelling_of_nan_is_nan(text):
    assert math.isnan(read_number(text))


@pytest.mark.parametrize("text", ["", "NA", "#N/A", "-", "None", "high", "info", "banana", "K", "[]", "5m"])
def test_a_word_or_a_missing_value_is_no_number(text):
    assert read_number(text) is None


def test_a_lone_separator_groups_thousands_only_in_a_whole_number_or_a_log():
    assert [read_number("1,500"), read_number("1.500", whole=True), read_logged_number("1,500")] == [1.5, 1500, 1500]
