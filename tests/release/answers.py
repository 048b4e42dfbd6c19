"""Replies of the API in a form that can be recorded, and how a later reply may differ from a recorded one."""

import csv
import hashlib


def content_of(response):
    """JSON as it is, CSV as a mapping for each row, and a file as its checksum."""
    kind = response.headers["Content-Type"]
    if kind.startswith("application/json"):
        return response.json()
    if kind.startswith("text/csv"):
        return list(csv.DictReader(response.text.splitlines()))
    return hashlib.sha256(response.content).hexdigest()


def without_additions(present, recorded):
    """The present answer, less the fields that the recorded one does not have. Replies may gain fields."""
    if isinstance(present, dict) and isinstance(recorded, dict):
        return {key: without_additions(present[key], recorded[key]) for key in recorded if key in present}
    if isinstance(present, list) and isinstance(recorded, list) and len(present) == len(recorded):
        return [without_additions(*pair) for pair in zip(present, recorded, strict=True)]
    return present
