"""Pure decisions: a snapshot of the cluster goes in, a plan comes out.

`policies/base.py` runs a decision, and docs/reference/scheduler.md gives the model behind it.
This package uses no Ray, torch, SQL or clock, and nothing else of Shoal that does.
"""

from shoal.schedulers.allocation.fair_share import decayed_usage
from shoal.schedulers.allocation.feasibility import refusal
from shoal.schedulers.allocation.holdings import Holdings
from shoal.schedulers.plan import Cause, JobPlan, Plan
from shoal.schedulers.policies import POLICY_NAMES, policy_named
from shoal.schedulers.resources import Quota, Resources
from shoal.schedulers.snapshot import (
    Block,
    Job,
    MoveCosts,
    Node,
    Pool,
    Snapshot,
    StepTiming,
    StopRule,
    Tenant,
)

__all__ = [
    "POLICY_NAMES",
    "Block",
    "Cause",
    "Holdings",
    "Job",
    "JobPlan",
    "MoveCosts",
    "Node",
    "Plan",
    "Pool",
    "Quota",
    "Resources",
    "Snapshot",
    "StepTiming",
    "StopRule",
    "Tenant",
    "decayed_usage",
    "policy_named",
    "refusal",
]
