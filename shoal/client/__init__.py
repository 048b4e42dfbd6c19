"""The Python client of the REST API. It may use the specs, the wire models and `upload`.

`resources/` has a method for each route. `rest.py` sends the requests, `retries.py` repeats those that fail,
and `credentials.py` finds the server and its token.
"""

from shoal.client.client import Client
from shoal.client.resources.jobs import Update

__all__ = ["Client", "Update"]
