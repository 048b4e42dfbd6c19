"""Shoal: elastic training for teams that share a GPU cluster.

This folder holds what all parts share, and uses none of them: the specs (`spec`, `search_spec`, `recipes`)
and their reader (`specfile`), the API's models (`wire`, `*_wire`), the client, the messages between
processes, storage, and `report`.
"""

from shoal.reporting import report

__all__ = ["report"]

__version__ = "0.1.0"
