"""The JSON in the tables: its form, and how it is read when another release wrote it."""

import json
from dataclasses import asdict, make_dataclass

import pytest
from sqlalchemy import Text, select, type_coerce, update

from shoal.errors import Unavailable
from shoal.service import cluster
from shoal.service.coordinator.control import Event, LogLine, MetricPoint
from shoal.service.db import tables
from shoal.service.db.columns import Json
from shoal.service.history import history
from shoal.service.jobs import jobs
from shoal.service.searches import searches
from shoal.wire import ClusterPatch
from tests.support.cluster import ADMIN, events, settle
from tests.support.searches import report, start_search
from tests.support.served import start_job

USERS_OWN_KEYS = {"params", "env", "labels", "node_labels", "gpu_types", "space", "time_s", "earlier_time_s"}
"""Mappings in which a further key is data, and not an unknown field."""
PLAIN_MAPPINGS = {"metrics", "settings", "nodes_wanted", "user_shares", "hosts"}


def stored_json(service, column):
    with service.database.read() as session:
        return [json.loads(text) for text in session.scalars(select(type_coerce(column, Text))) if text]


def rewrite(service, column, change):
    raw = type_coerce(column, Text)
    with service.database.write() as session:
        for text in set(session.scalars(select(raw))) - {None}:
            changed = type_coerce(json.dumps(change(json.loads(text))), Text)
            session.execute(update(column.table).where(raw == text).values({column: changed}))


def with_unknown_fields(value, name):
    if isinstance(value, list):
        items = [with_unknown_fields(item, f"{name} item") for item in value]
        return [*items, "later"] if name == "results item" else items
    if not isinstance(value, dict):
        return value
    known = {key: with_unknown_fields(item, key) for key, item in value.items()}
    return known if name in USERS_OWN_KEYS | PLAIN_MAPPINGS else known | {"later": {"field": [1]}}


def with_another_field(message):
    """The message as a coordinator of a later release might send it."""
    later = make_dataclass("Later", [("later", int, 1)], bases=(type(message),), frozen=True)
    return later(**asdict(message))


def test_unknown_fields_at_any_depth_change_nothing(service):
    cluster.patch(service, ADMIN, ClusterPatch(pools=[{"name": "spot", "cpus": 8, "max_nodes": 0}]))
    sections = {"stop": {"metric": "loss", "target": 0}, "checkpoints": {"best": {"metric": "loss"}}}
    search_id = start_search(service, sections)
    report(service, search_id, 1, epoch=1, accuracy=0.5)
    columns = [
        column
        for table in tables.Base.metadata.sorted_tables
        for column in table.columns
        if isinstance(column.type, Json)
    ]

    def read_all():
        with service.database.read() as session:
            return [session.scalars(select(one).order_by(*one.table.primary_key)).all() for one in columns]

    before = read_all()
    for column in columns:
        rewrite(service, column, lambda value, name=column.name: with_unknown_fields(value, name))
    assert "later" in stored_json(service, tables.Search.spec)[0]["search"]["space"]["params.lr"]
    assert [one[4:] for found in stored_json(service, tables.Trial.results) for one in found] == [["later"]]
    assert read_all() == before
    settle(service)
    assert searches.get(service, ADMIN, search_id).best.value == 0.5


@pytest.mark.parametrize("column", ["spec", "training"])
def test_a_later_version_is_refused_rather_than_misread(service, column):
    job_id, coordinator = start_job(service)
    coordinator.progress(100)
    settle(service)
    rewrite(service, tables.Job.__table__.c[column], lambda value: value | {"version": 2})
    with pytest.raises(Unavailable, match=r"version 2, which a later release .* Upgrade this replica"):
        jobs.get(service, ADMIN, job_id)


def test_what_is_stored_does_not_follow_a_field_that_messages_gain(service):
    job_id, coordinator = start_job(service)
    coordinator.progress(200, time_s={"compute": 1.5}, sent_bytes=64)
    coordinator.training = with_another_field(coordinator.training)
    service.runtime.nodes = {"node-0": with_another_field(service.runtime.nodes["node-0"])}
    for record in (LogLine(1, "b1", 0, "hello"), MetricPoint(1, "loss", 8, 2), Event(1, "novel", "", 8)):
        coordinator.spool.add(with_another_field(record))

    assert settle(service, job_id).metrics == {"loss": 2}
    assert [line.text for line in history.logs(service, ADMIN, job_id).items] == ["hello"]
    assert [event.samples for event in events(service, job_id, "novel")] == [8]
    assert stored_json(service, tables.Node.offer) == [
        {"version": 1, "id": "node-0", "cpus": 2, "gpus": 0, "memory_gb": 16}
        | {"gpu_type": None, "labels": {}, "spot": False, "draining": False, "mismatch": None, "host": None}
    ]
    assert stored_json(service, tables.Block.worker) == [{"version": 1, "cpus": 1, "gpus": 0, "memory_gb": 0}]
    assert stored_json(service, tables.Job.training) == [
        {"version": 1, "samples": 200, "total_samples": 1000, "dataset_size": 100, "epoch": 2, "epochs": 10}
        | {"base_batch_size": 10, "batch_size": 10, "local_steps": 2, "block_rounds": 4}
        | {"samples_per_s": 50, "noise_scale": None, "holding": None, "finishing": False, "inherited": False}
        | {"time_s": {"compute": 1.5}, "sent_bytes": 64, "earlier_time_s": {}, "earlier_sent_bytes": 0}
        | {"unit": "samples", "overlap": False, "fragments": None, "compression": "none", "raw_samples": None}
    ]


def test_a_stored_spec_has_only_the_specs_own_fields(service):
    """A replica of release 0.1.0 refuses any other, and may be running beside this one during an upgrade."""
    job_id, _ = start_job(service)
    assert stored_json(service, tables.Job.spec) == [jobs.get(service, ADMIN, job_id).spec.model_dump()]
