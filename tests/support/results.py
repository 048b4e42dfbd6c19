"""Models and searches that are hard to show: long names, many metrics, close values and many settings."""

import math

from shoal.model_wire import NewModel
from shoal.service.artifacts import registry
from tests.support.cluster import ADMIN, settle
from tests.support.searches import finish, report, start_search, stop_early
from tests.support.served import start_job, store_checkpoint, store_output

LONG = "resnet50-imagenet-augmented-cosine-schedule-label-smoothing-mixed-precision-run"
LONG_METRIC = "validation/accuracy_at_one_of_the_averaged_weights"
FOLDER = "/datasets/imagenet/2012/resized-to-256-pixels"
MANY_METRICS = {f"a_layer_{number:02}_gradient_norm": number / 7 for number in range(24)}
NINE_SETTINGS = {
    "params.batch_size": {"choice": [128, 16, 512, 64]},
    "params.beta2": {"choice": [0.99999, 0.99995]},
    "params.data": {"choice": [f"{FOLDER}/fold-{fold}/train.tar" for fold in "ab"]},
    "params.optimizer.learning_rate": {"loguniform": [1e-5, 0.1]},
    "params.optimizer.weight_decay": {"uniform": [0.00012345, 0.05]},
    "params.tag": {"choice": ["0.05", 0.05]},
    "params.scheduler_warmup_fraction_of_all_the_steps": {"uniform": [0, 0.2]},
    "params.depth": {"integer": [2, 12]},
    "params.activation": {"choice": ["relu", "gelu_with_tanh_approximation", None]},
}


def register_weights(service, model_name, metrics, description="", **spec):
    """A model of the checkpoint of a job that has ended."""
    job_id, coordinator = start_job(service, **spec)
    store_checkpoint(service, job_id, "00001-000001", b"weights", **metrics)
    coordinator.finish()
    settle(service)
    return registry.register(service, ADMIN, NewModel(name=model_name, job=job_id, description=description))


def register_files(service, name, files):
    job_id, coordinator = start_job(service)
    for path, content in files.items():
        store_output(service, job_id, path, content)
    coordinator.finish()
    settle(service)
    return registry.register(service, ADMIN, NewModel(name=name, job=job_id))


def close_models(service):
    """Three models whose names differ at their ends, and whose accuracies in their fifth digits."""
    about = "Trained with the longer schedule, on all of the cleaned data. " * 3
    return [
        register_weights(
            service, f"{LONG}-{letter}", MANY_METRICS | {"val_accuracy": accuracy, "error": error}, about
        )
        for letter, accuracy, error in [("a", 0.99995, 0.2), ("b", 0.99999, 0.1), ("c", 0.5, 0.3)]
    ]


def close_search(service):
    """A search over nine settings. Trials 1 and 2 nearly tie, 3 diverges, 4 is stopped and 5 is silent."""
    job = {"name": f"{LONG}-search"}
    search_id = start_search(service, job, metric=LONG_METRIC, trials=5, parallel=5, space=NINE_SETTINGS)
    for number in (1, 2, 3, 4):
        report(service, search_id, number, 1, **{LONG_METRIC: 0.1 * number})
    for number, value in [(1, 0.99995), (2, 0.99999), (3, math.nan)]:
        finish(service, search_id, number, **{LONG_METRIC: value})
    stop_early(service, search_id, 4)
    finish(service, search_id, 5, loss=1)
    return search_id
