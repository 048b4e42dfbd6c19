"""The database, storage and other parts that the functions behind the API work on."""

import threading

from shoal.service.db.batching import Batcher
from shoal.service.db.database import Database
from shoal.service.db.leader import LeaderLease
from shoal.service.db.vault import Vault
from shoal.service.limits import Limits
from shoal.storage.stores import Storage


class Context:
    """The API never touches the cluster: it writes rows, and sets `changed` to wake the reconciler."""

    def __init__(
        self, database: Database, storage: Storage, lease: LeaderLease, limits: Limits, vault: Vault
    ) -> None:
        self.database = database
        self.storage = storage
        self.lease = lease
        self.limits = limits
        self.vault = vault
        self.submissions = Batcher("submissions")
        self.tokens_to_check = Batcher("tokens")
        self.changed = threading.Event()
