"""Arithmetic on spans of positions."""

from shoal.protocol.progress import Budget, Span

SEGMENT = 10**12
PASS = 10**9 * SEGMENT
"""In a stream, a position is its pass × PASS + its shard or batch × SEGMENT + its offset in that segment."""


def segment_of(position: int) -> int:
    """The first position of the shard or batch that this position lies in."""
    return position - position % SEGMENT


def count(spans: list[Span]) -> int:
    return sum(end - start for start, end in spans)


def cut(spans: list[Span], samples: int) -> tuple[list[Span], list[Span]]:
    """The first so many samples, and the rest."""
    head: list[Span] = []
    for index, (start, end) in enumerate(spans):
        if samples < end - start:
            if samples:
                head.append((start, start + samples))
            return head, [(start + samples, end), *spans[index + 1 :]]
        head.append((start, end))
        samples -= end - start
    return head, []


def share(spans: list[Span], parts: int) -> list[list[Span]]:
    return [_part(spans, index, parts, 1) for index in range(parts)]


def _part(spans: list[Span], index: int, parts: int, grain: int) -> list[Span]:
    """Consecutive parts differ in size by one run of `grain` samples at most, the larger ones first."""
    size, extra = divmod(-(-count(spans) // grain), parts)
    rest = cut(spans, (index * size + min(index, extra)) * grain)[1]
    return cut(rest, (size + (index < extra)) * grain)[0]


def share_batch(spans: list[Span], workers: int, budget: Budget, *, roomy: bool) -> list[list[Span]]:
    return [part_of_batch(spans, place, workers, budget, roomy=roomy) for place in range(workers)]


def part_of_batch(spans: list[Span], place: int, workers: int, budget: Budget, *, roomy: bool) -> list[Span]:
    """One worker's part of a step. `roomy` says that a full batch gives every worker two samples or more.

    A script that would never get a lone sample from a full batch may fail on one, so fewer workers take part.
    """
    busy = min(workers, max(1, count(spans) // 2)) if roomy or budget.batch_norm_1d else workers
    return _part(spans, place, busy, budget.grain) if place < busy else []


def merged(spans: list[Span]) -> list[Span]:
    """The same positions in rising order, in as few spans as can be."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined
