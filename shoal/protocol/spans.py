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


def share(spans: list[Span], parts: int, grain: int = 1) -> list[list[Span]]:
    """Consecutive parts whose sizes differ by one run of `grain` samples at most, the larger ones first."""
    size, extra = divmod(-(-count(spans) // grain), parts)
    shares = []
    for index in range(parts):
        part, spans = cut(spans, (size + (index < extra)) * grain)
        shares.append(part)
    return shares


def share_batch(spans: list[Span], workers: int, budget: Budget, *, roomy: bool) -> list[list[Span]]:
    """Each worker's part of a step. `roomy` says that a full batch gives every worker two samples or more.

    A script that would never get a lone sample from a full batch may fail on one, so fewer workers take part.
    """
    busy = min(workers, max(1, count(spans) // 2)) if roomy or budget.batch_norm_1d else workers
    return share(spans, busy, budget.grain) + [[] for _ in range(workers - busy)]


def merged(spans: list[Span]) -> list[Span]:
    """The same positions in rising order, in as few spans as can be."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and joined[-1][1] == start:
            start = joined.pop()[0]
        joined.append((start, end))
    return joined
