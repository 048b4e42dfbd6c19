"""When steps that were skipped for a gradient that is not finite mean that training has failed."""

DIVERGED = "Training diverged"
"""How the error of such a job begins."""
_MOST_IN_A_ROW = 10
_ADVICE = "Try a lower learning rate, or look for NaN in the data."


def after_skip(skipped_in_a_row: int, position: int) -> str | None:
    if skipped_in_a_row < _MOST_IN_A_ROW:
        return None
    return (
        f"{DIVERGED}: {skipped_in_a_row} steps in a row had a gradient that is not finite, "
        f"up to sample {position:,}. {_ADVICE}"
    )


def at_end(skipped_samples: int, samples: int) -> str | None:
    if 2 * skipped_samples <= samples:
        return None
    return (
        f"{DIVERGED}: {skipped_samples:,} of {samples:,} samples were in steps whose gradient "
        f"is not finite. {_ADVICE}"
    )


def in_weights(name: str) -> str:
    return f"{DIVERGED}: {name} is no longer finite, so it was not saved. {_ADVICE}"
