"""The client's methods for searches."""

import time
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path

from shoal.client.connection import Connection
from shoal.client.rest import route
from shoal.search_spec import SearchSpec
from shoal.search_wire import Search, SearchPatch, SearchSummary

_POLL_S = 1.0


class Searches(Connection):
    def submit_search(
        self, spec: SearchSpec, folder: str | Path | None = None, *, idempotency_key: str | None = None
    ) -> Search:
        """Starts a search, as `submit` queues a job."""
        return self._submit(Search, "searches", spec, folder, idempotency_key)

    def search(self, search_id: str) -> Search:
        """A search as it stands, with all its trials."""
        return self._api.get(Search, route("searches", search_id))

    def searches(
        self, *, tenant: str | None = None, states: Sequence[str] = (), owner: str | None = None
    ) -> Iterator[SearchSummary]:
        """Searches without their trials, newest first."""
        return self._api.items(SearchSummary, route("searches", tenant=tenant, state=states, owner=owner))

    def follow_search(self, search_id: str) -> Iterator[Search]:
        """Yields the search once a second until it is over."""
        for turn in count():
            yield (search := self._patiently(lambda: self.search(search_id), has_answered=turn > 0))
            if search.state.final:
                return
            time.sleep(_POLL_S)

    def cancel_search(self, search_id: str) -> Search:
        """Ends a search and its open trials."""
        return self._api.send(Search, "POST", route("searches", search_id, "cancel"))

    def pause_search(self, search_id: str) -> Search:
        """Pauses a search and its open trials."""
        return self._api.send(Search, "POST", route("searches", search_id, "pause"))

    def resume_search(self, search_id: str) -> Search:
        """Resumes a paused search."""
        return self._api.send(Search, "POST", route("searches", search_id, "resume"))

    def extend_search(self, search_id: str, patch: SearchPatch) -> Search:
        """Changes the name, labels, priority or budgets. With more budget, one that has succeeded runs on."""
        return self._api.send(Search, "PATCH", route("searches", search_id), patch)

    def export_search(self, search_id: str) -> bytes:
        """The leaderboard, as a CSV file."""
        return self._api.request("GET", route("searches", search_id, "trials.csv"))
