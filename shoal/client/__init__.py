"""The Python client of the REST API. It may use the specs, the wire models and `upload`.

`client.py` has a method for each route. `rest.py` sends the requests, `retries.py` repeats those that fail,
and `credentials.py` finds the server and its token.
"""

from shoal.client.client import Client, Update

__all__ = ["Client", "Update"]
