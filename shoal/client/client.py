"""A method for each route of the API. The command line is built on these, so they can do all that it can."""

from shoal.client.resources.access import Access
from shoal.client.resources.continuing import Continuing
from shoal.client.resources.inside import Inside
from shoal.client.resources.jobs import Jobs
from shoal.client.resources.models import Models
from shoal.client.resources.searches import Searches
from shoal.client.resources.storage import Storage
from shoal.client.resources.tenants import Tenants
from shoal.client.resources.webhooks import Webhooks


class Client(Jobs, Continuing, Inside, Models, Searches, Storage, Tenants, Access, Webhooks):
    """Talks to one server. Failures are raised as the classes in `shoal.errors`.

    `url` and `token` default to `SHOAL_URL` and `SHOAL_TOKEN`, then to those of the last `login`, and then
    to the server in the default home.
    `patience_s` is how long `submit`, `follow` and `wait` go on trying when the server goes away, and how
    long any call waits out the server's limits on requests and queued jobs.
    `proxy` is the URL of an HTTP proxy. It defaults to `SHOAL_PROXY`, and an empty one means none.
    `HTTP_PROXY`, `HTTPS_PROXY` and `.netrc` are ignored, so that the token goes nowhere unasked.
    """
