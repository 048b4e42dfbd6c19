"""The Python client of the REST API. It may use the specs, the wire models and `upload`."""

from shoal.client.client import Client, Update

__all__ = ["Client", "Update"]
