"""The scheduling policies, by name. They may use `estimates` and `allocation`.

To add one, subclass `base.Policy` in a new file here, list it in `_POLICIES`, and give it a row in
docs/reference/scheduler.md. The service, the command line and the simulator all read this one list.
"""

from shoal.schedulers.policies.base import Policy
from shoal.schedulers.policies.baselines import DrfPolicy, FifoPolicy, TiresiasPolicy
from shoal.schedulers.policies.optimus import OptimusPolicy
from shoal.schedulers.policies.shoal_policy import ShoalPolicy
from shoal.schedulers.policies.slaq import SlaqFairPolicy, SlaqPolicy

_POLICIES: dict[str, type[Policy]] = {
    "shoal": ShoalPolicy,
    "optimus": OptimusPolicy,
    "slaq": SlaqPolicy,
    "slaq-fair": SlaqFairPolicy,
    "drf": DrfPolicy,
    "tiresias": TiresiasPolicy,
    "fifo": FifoPolicy,
}
POLICY_NAMES = tuple(_POLICIES)


def policy_named(name: str) -> type[Policy]:
    """The policy of that name, ready for live use or for the simulator."""
    if name not in _POLICIES:
        raise ValueError(f"There is no policy {name!r}; choose from {', '.join(POLICY_NAMES)}.")
    return _POLICIES[name]
