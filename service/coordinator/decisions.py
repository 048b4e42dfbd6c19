"""Decides what a job's members do next: another round, or one of the things that happen between rounds."""

from shoal.protocol import messages as m
from shoal.service.coordinator.block import BlockHandle
from shoal.service.coordinator.rounds.discipline import discipline_for
from shoal.service.coordinator.training import Phase, TrainingController


def advance(training: TrainingController) -> None:
    """Call it after anything has changed."""
    if training.failure:
        return
    training.end_phase_if_done()
    training.announce_stop()
    if training.phase is Phase.BOUNDARY:
        _at_boundary(training)
    if _may_overlap(training):
        training.deal()
    if training.rounds.sync.staleness:
        training.staleness.advance(training.state.ledger, everyone_needed=_everyone_is_needed(training))
    if training.stints.under_way:
        training.stints.end_if(_needs_boundary(training))
    if training.rounds.sending_fragments and _is_resizing(training):  # Such a round is long.
        training.rounds.cut_short()
    training.follow_up_departures()


def _at_boundary(training: TrainingController) -> None:
    """The cases are in order of precedence."""
    state, rounds, check, newcomers = training.state, training.rounds, training.check, training.newcomers
    over = state.ledger.done or training.stop_reason is not None
    # The code after the batches runs for an epoch that is cut short too, and may report a best value.
    cut_short = over and state.ledger.samples > 0 and not (state.between_epochs or state.ledger.done)
    closing = state.epoch_over or (cut_short and not rounds.script_exiting)
    if not rounds.members:
        if newcomers and not training.saver.busy:
            training.restore(newcomers[:1])
    elif rounds.late:
        _save_and_train_on(training)
    elif state.differing:
        training.copy_differing_parts()
        if training.copying.done:  # A lone block has nothing to fetch.
            training.end_phase_if_done()
            _at_boundary(training)
    elif closing and rounds.membership.workers > 1 and not state.is_settled("networks"):
        training.settle("networks")
    elif closing:
        training.close_epoch()
    elif (compared := _comparison_due(training, over=over)) and not state.is_settled(compared):
        training.settle(compared)
    elif check and check.restore_due(rounds.dealt, over=over):
        if training.saver.error:
            training.failure = training.saver.error
        elif training.ensure_saved():
            check.restored = True
            training.restore(rounds.members)
    elif over:
        training.finish()
    elif joining := _due_to_join(training):
        training.admit(joining)
    elif training.saver.secure_best(rounds.members[0], state):
        _retire_or_train(training)


def _save_and_train_on(training: TrainingController) -> None:
    """Only a round can bring a late block back. All else but a save waits for that."""
    saver, state = training.saver, training.state
    if saver.due and training.rounds.members[0] not in training.rounds.late:
        if not state.is_settled("nothing"):
            training.settle("nothing")
            return
        training.ensure_saved()
    saver.order_held(state)
    training.deal()
    if training.stop_reason or state.skipping_epoch:
        training.rounds.cut_short()


def _comparison_due(training: TrainingController, *, over: bool) -> m.Comparison | None:
    """Anything but another round must wait until each script has run the code after its last step."""
    members = training.rounds.members
    if over or members[0].retiring:
        return "everything"
    changing = (
        _due_to_join(training) or any(block.retiring for block in members) or _short_of_workers(training)
    )
    return "nothing" if changing or training.saver.due or training.check else None


def _due_to_join(training: TrainingController) -> list[BlockHandle]:
    """The newcomers for which the job is to stand still now. The others follow its rounds first."""
    rounds, following = training.rounds, training.copying.following
    if not (newcomers := training.newcomers):
        return []
    idle = not rounds.dealt or training.check or _short_of_workers(training) or _awaits_verdict(training)
    # A member that is retiring may have little time left, and may be the last.
    if (
        idle
        or any(block.retiring for block in rounds.members)
        or not all(map(following.can_follow, newcomers))
    ):
        return newcomers
    return list(rounds.followers) if following.complete else []


def _retire_or_train(training: TrainingController) -> None:
    members, saver, waiting = training.rounds.members, training.saver, training.waiting
    leaving = [block for block in members if block.retiring]
    required = training.desired.assigned if training.check else None
    if leaving == members and not training.ensure_saved():
        waiting.reason = "saving a checkpoint before the last block retires"
    elif members[0].retiring and saver.best.unstored and not saver.error:
        saver.order_held(training.state)
    elif leaving:
        for block in leaving:
            training.remove(block)
            block.dismiss(block.retiring or "")
        _at_boundary(training)
    elif _short_of_workers(training):
        training.ensure_saved()
        waiting.wait_for_minimum()
    elif not (waiting.gathering(training.blocks, required) or _awaits_verdict(training)):
        # A save can fall due at any moment, even since this boundary was found to need no settling.
        if saver.due and training.state.is_settled("nothing"):
            training.ensure_saved()
        saver.order_held(training.state)
        waiting.note_training()
        training.deal(in_stint=not _needs_boundary(training))


def _may_overlap(training: TrainingController) -> bool:
    """Whether to deal the next round while this one travels, which puts off the next round boundary."""
    rounds = training.rounds
    return (
        len(rounds.open) == 1
        and rounds.open[0].overlaps
        and len(rounds.present) > 1
        and discipline_for(training.next_plan()).overlaps
        and not (training.saver.due or training.saver.held_due or training.staleness.someone_is_back)
        and not _everyone_is_needed(training)
    )


def _needs_boundary(training: TrainingController) -> bool:
    """Whether exact steps must go one at a time."""
    return training.saver.due or training.saver.held_due or _job_is_changing(training)


def _everyone_is_needed(training: TrainingController) -> bool:
    """Whether the open rounds must be followed by a round boundary at which all members stand."""
    ledger = training.state.ledger
    return (
        not ledger.has_more
        or any(ledger.budget.averages_within(round.global_steps) for round in training.rounds.open)
        or _job_is_changing(training)
    )


def _job_is_changing(training: TrainingController) -> bool:
    rounds, state, check = training.rounds, training.state, training.check
    return bool(
        training.stop_reason
        or state.skipping_epoch
        or _is_resizing(training)
        or (check and check.restore_due(rounds.dealt, over=False))
        or _awaits_verdict(training)
        or _short_of_workers(training)
    )


def _is_resizing(training: TrainingController) -> bool:
    return bool(training.newcomers) or any(block.retiring for block in training.rounds.members)


def _short_of_workers(training: TrainingController) -> bool:
    return training.waiting.short_of_workers(training.desired.min_workers)


def _awaits_verdict(training: TrainingController) -> bool:
    state = training.state
    return training.rung_wait.awaited(training.desired.rung, state.curves, state.ledger.epoch_size)
