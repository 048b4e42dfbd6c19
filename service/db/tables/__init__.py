"""The tables. Times are seconds since the Unix epoch. A change here needs a migration.

A few columns keep a name from the first release, which is given where it differs from the attribute's.
"""

from shoal.service.db.tables.artifacts import Checkpoint, Model, ModelMetric, ModelShare, Upload
from shoal.service.db.tables.base import Base
from shoal.service.db.tables.cluster import Cluster, Node, Tenant
from shoal.service.db.tables.history import Event, JobRecord, LogLine, MetricPoint
from shoal.service.db.tables.identity import (
    Account,
    AuditEntry,
    GroupRole,
    Member,
    Secret,
    SignIn,
    Token,
    User,
)
from shoal.service.db.tables.inside import Inspection, InspectionAnswer, WorkerUse
from shoal.service.db.tables.jobs import Job, JobLabel, StepTiming, Submitted, Usage, Wanted
from shoal.service.db.tables.running import Assignment, Attempt, Block, Phase
from shoal.service.db.tables.searches import Search, Trial
from shoal.service.db.tables.webhooks import Notification, Webhook

__all__ = [
    "Account",
    "Assignment",
    "Attempt",
    "AuditEntry",
    "Base",
    "Block",
    "Checkpoint",
    "Cluster",
    "Event",
    "GroupRole",
    "Inspection",
    "InspectionAnswer",
    "Job",
    "JobLabel",
    "JobRecord",
    "LogLine",
    "Member",
    "MetricPoint",
    "Model",
    "ModelMetric",
    "ModelShare",
    "Node",
    "Notification",
    "Phase",
    "Search",
    "Secret",
    "SignIn",
    "StepTiming",
    "Submitted",
    "Tenant",
    "Token",
    "Trial",
    "Upload",
    "Usage",
    "User",
    "Wanted",
    "Webhook",
    "WorkerUse",
]
