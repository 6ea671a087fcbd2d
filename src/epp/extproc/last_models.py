"""Answers `GET /v1/models` while the pool is empty, from the lists of the last pods to leave it.

No server is there to check the client's key. So a list that needed one is shown only to a client that has
the key that the picker read it with.
"""

from collections.abc import Mapping
from hmac import compare_digest

from epp.apis.model_list import Entry, with_rule_names
from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.types import Endpoint, Request
from epp.extproc import replies
from epp.extproc.listing import asks_for_models


class LastModels(Observer):
    def __init__(self, store: Datastore, api_key: str = "") -> None:
        self._store = store
        self._authorization = f"Bearer {api_key}".encode() if api_key else b""
        self._lists: list[tuple[Mapping[str, Entry] | None, bool]] = []
        """Of the pods that left together, each list and whether it needed a key."""
        self._left_behind: object = None
        """The pool as they left it."""
        store.subscribe(self)

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self._left_behind = None

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if endpoint.models is not None or endpoint.needs_key:
            if self._left_behind is not self._store.endpoints:
                self._lists, self._left_behind = [], self._store.endpoints
            self._lists.append((endpoint.models, endpoint.needs_key))

    def reply(self, request: Request) -> bytes | None:
        """None if the request is for something else, or its client is not known to be allowed a list."""
        if not (self._store.synced and asks_for_models(request)):
            return None
        sent = request.headers.get("authorization", "").encode(errors="replace")
        has_key = bool(self._authorization) and compare_digest(sent, self._authorization)
        # A picker that has seen no pod takes the servers to need a key if it was given one.
        lists = self._lists or [({}, bool(self._authorization))]
        shown = [models for models, needs_key in lists if models is not None and (has_key or not needs_key)]
        if not shown:
            return None
        entries = with_rule_names(self._store, {name: e for models in shown for name, e in models.items()})
        return replies.answer(200, {"object": "list", "data": entries}, {}, "epp_model_list")
