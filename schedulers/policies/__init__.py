"""The policies, by name.

A new one subclasses the class in `base.py` and is listed here. It may use `estimates` and `allocation`.
"""

from shoal.schedulers.plan import Policy
from shoal.schedulers.policies.baselines import Drf, Fifo, Tiresias
from shoal.schedulers.policies.optimus import Optimus
from shoal.schedulers.policies.shoal_policy import Shoal
from shoal.schedulers.policies.slaq import Slaq, SlaqFair

_POLICIES: dict[str, Policy] = {
    "shoal": Shoal,
    "optimus": Optimus,
    "slaq": Slaq,
    "slaq-fair": SlaqFair,
    "drf": Drf,
    "tiresias": Tiresias,
    "fifo": Fifo,
}
POLICY_NAMES = tuple(_POLICIES)


def policy_named(name: str) -> Policy:
    """The policy of that name, ready for live use or for the simulator."""
    if name not in _POLICIES:
        raise ValueError(f"There is no policy {name!r}; choose from {', '.join(POLICY_NAMES)}.")
    return _POLICIES[name]
