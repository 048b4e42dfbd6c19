import gc

from shoal.trainers.step.instances import instances_of


class Schedule:
    pass


def test_subclasses_are_found_and_an_unfinished_tuple_is_never_held(monkeypatch):
    """A tuple that is made from a generator cannot be resized while anything else refers to it."""
    made, held = [Schedule(), type("Own", (type("Base", (Schedule,), {}),), {})()], []

    def holding(search):
        return lambda *arguments: held.append(search(*arguments)) or held[-1]

    for name in ("get_objects", "get_referrers"):
        monkeypatch.setattr(gc, name, holding(getattr(gc, name)))
    found = tuple(instances_of(Schedule) for _ in range(2))
    assert set(found[0]) == set(made)
