import pytest

from shoal.comparison import Excerpt, differences, excerpts
from shoal.spec import JobSpec


def differing(*params):
    return differences([JobSpec(command="python train.py", params=one) for one in params])


@pytest.mark.parametrize(
    ("values", "shown"),
    [
        (["adam", "sgd"], ["adam", "sgd"]),
        ([0.05, "0.05"], ["0.05", '"0.05"']),
        ([True, "true", 1, 1.0], ["true", '"true"', "1", "1.0"]),
        ([None, "null", {}], ["null", '"null"', "{}"]),
        (["a b", "a  b", "a b "], ['"a b"', '"a  b"', '"a b "']),
        (["ab", "a\u200bb"], ['"ab"', '"a\\u200bb"']),
        (["", "-"], ['""', '"-"']),
    ],
)
def test_different_values_are_written_differently(values, shown):
    assert differing(*({"x": value} for value in values)) == {"params.x": shown}


def test_a_key_with_a_dot_is_not_taken_for_a_nested_one():
    assert differing({"a.b": 1}, {"a": {"b": 1}}) == {'params."a.b"': ["1", None], "params.a.b": [None, "1"]}


def test_only_what_all_texts_share_is_shortened():
    start, end = "s " * 100, " e" * 100
    first, second, third, absent = excerpts(
        [f"{start}{middle}{end}" for middle in ("a 0.1", "a 0.2", "b")] + [None]
    )
    assert first == Excerpt(f"…{start[-40:]}a ", "0.1", f"{end[:40]}…")
    assert (second.differing, third.differing, absent) == ("0.2", "b", None)


def test_a_text_that_another_begins_with_is_kept_whole():
    assert excerpts(["a", "a a"]) == [Excerpt("a", "", ""), Excerpt("a", " a", "")]
