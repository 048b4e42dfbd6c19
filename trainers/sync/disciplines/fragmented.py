"""Local SGD in which the blocks average one fragment of the weights after another, within the round."""

from shoal.protocol import messages as m
from shoal.trainers.sync.disciplines.local_sgd import LocalSgdSync
from shoal.trainers.sync.fragments import FragmentMixer


class FragmentedSync(LocalSgdSync):
    """Fragments leave at even gaps, the first layers first. The round ends as any round of local SGD does."""

    _mixer: FragmentMixer
    _sent = 0
    _due: int | None = None
    """How many steps will have been taken when the fragment that is under way is mixed in."""

    def begin(self, order: m.Train) -> None:
        super().begin(order)
        assert order.plan.fragments
        self._mixer = FragmentMixer(self._exchanger, order, order.plan.fragments.count)

    def end_step(self, order: m.Train, step: int) -> bool:
        done, taken, fragments = super().end_step(order, step), step + 1, order.plan.fragments
        assert fragments
        if taken == self._due:
            with self._exchanger.stopwatch.during("global_averaging"):
                self._mixer.mix_in(fragments.lag)
                if (replica := self._stepper.replica).workers > 1:
                    replica.align(self._stepper.trained())
            self._due = None
        its_turn = taken * fragments.count >= (self._sent + 1) * order.plan.period
        if its_turn and self._due is None and taken + fragments.lag < len(order.steps):
            with self._exchanger.stopwatch.during("global_averaging"):
                self._mixer.send(self._sent % fragments.count)
            self._sent, self._due = self._sent + 1, taken + fragments.lag
        if taken == len(order.steps):
            del self._mixer  # Its scratch space is given up before the round's own exchange needs any.
        return done
