"""What coordinators and the cluster report, in the types that are stored.

Each field is named, so that one which a message gains is not stored by accident.
"""

from shoal.service.coordinator import control
from shoal.service.db import stored
from shoal.service.runtime import interface as runtime


def node(offer: runtime.Node) -> stored.Node:
    return stored.Node(
        id=offer.id,
        cpus=offer.cpus,
        gpus=offer.gpus,
        memory_gb=offer.memory_gb,
        gpu_type=offer.gpu_type,
        labels=offer.labels,
        spot=offer.spot,
        draining=offer.draining,
    )


def training(report: control.TrainingStatus, previous: stored.TrainingStatus | None) -> stored.TrainingStatus:
    """A coordinator counts from the start of its attempt, so a report that is repeated adds nothing."""
    earlier_s = previous.earlier_time_s if previous else {}
    earlier_bytes = previous.earlier_sent_bytes if previous else 0
    return stored.TrainingStatus(
        samples=report.samples,
        total_samples=report.total_samples,
        dataset_size=report.dataset_size,
        epoch=report.epoch,
        epochs=report.epochs,
        base_batch_size=report.base_batch_size,
        batch_size=report.batch_size,
        local_steps=report.local_steps,
        block_rounds=report.block_rounds,
        samples_per_s=report.samples_per_s,
        noise_scale=report.noise_scale,
        holding=report.holding,
        finishing=report.finishing,
        time_s=earlier_s
        | {name: earlier_s.get(name, 0) + spent_s for name, spent_s in report.time_s.items()},
        sent_bytes=earlier_bytes + report.sent_bytes,
        earlier_time_s=earlier_s,
        earlier_sent_bytes=earlier_bytes,
    )
