"""Which models each endpoint serves, and which responses it has stored."""

from collections.abc import Iterable, Mapping
from typing import Any

from xxhash import xxh3_64_intdigest

from epp.core.datastore import Datastore
from epp.core.types import Endpoint

_MAX_RESPONSES = 200_000

Entry = Mapping[str, Any]


def lacks(endpoint: Endpoint, model: str) -> bool:
    """Whether the endpoint's list of models is known, and does not have this one."""
    return bool(model) and endpoint.models is not None and model not in endpoint.models


def targets_served(store: Datastore) -> dict[tuple[str, str], int]:
    """How many endpoints list each target of each rule, by the client's name and the target's."""
    rules = (*store.models.inference_models.values(), *store.models.rewrites.values())
    pairs = {(r.model or "*", name) for r in rules for name in [n for n, _ in r.targets] or [r.model or ""]}
    return {pair: sum(pair[1] in (e.models or ()) for e in store.endpoints) for pair in pairs}


def model_list(store: Datastore, own: Iterable[Entry], answered: Endpoint) -> list[Entry]:
    """One endpoint's entries, then the rest of the pool's, then the names that clients may use.

    `answered` is the endpoint that accepted the client's request. Models that other endpoints list only
    to holders of an API key are added only if `answered` checks for a key too.
    """
    entries = {entry["id"]: entry for entry in own}
    for endpoint in store.endpoints:
        if answered.needs_key or not endpoint.needs_key:
            entries = {**entries, **(endpoint.models or {}), **entries}
    return with_rule_names(store, entries)


def with_rule_names(store: Datastore, entries: dict[str, Entry]) -> list[Entry]:
    """The entries, and one for each further name that a rule lets clients use."""
    created = max((n for entry in entries.values() if type(n := entry.get("created")) is int), default=0)
    for name in sorted(store.models.names() - entries.keys()):
        entries[name] = {"id": name, "object": "model", "created": created, "owned_by": store.name}
    return list(entries.values())


def entries_of(document: object) -> list[Entry] | None:
    """The entries of a `/v1/models` reply, or None if it is not one."""
    data = document.get("data") if isinstance(document, dict) else None
    if not isinstance(data, list):
        return None
    return [entry for entry in data if isinstance(entry, dict) and isinstance(entry.get("id"), str)]


def _digest(response_id: str) -> int:
    return xxh3_64_intdigest(response_id.encode(errors="surrogatepass"))


class StoredResponses:
    """Which endpoint made each recent response of the Responses API."""

    def __init__(self, store: Datastore) -> None:
        self._store = store
        # By address and UID, so that a departed endpoint is not kept alive, nor mistaken for its successor.
        self._recent: dict[int, tuple[str, str, int | None]] = {}
        self._older: dict[int, tuple[str, str, int | None]] = {}

    def remember(self, response_id: str, endpoint: Endpoint) -> None:
        self.adopt(key := _digest(response_id), endpoint)
        self._store.events.response_stored(key, endpoint)

    def adopt(self, key: int, endpoint: Endpoint) -> None:
        """Records a response by the hash of its id, which is all that other replicas share."""
        # Two generations bound the memory with no work for each entry: the older is dropped whole.
        if len(self._recent) >= _MAX_RESPONSES // 2:
            self._older, self._recent = self._recent, {}
        self._recent[key] = endpoint.address, endpoint.uid, endpoint.rank

    def holder(self, response_id: str) -> Endpoint | None:
        """The endpoint that stored the response, if that is known and it is still in the pool."""
        address, uid, rank = (
            self._recent.get(key := _digest(response_id)) or self._older.get(key) or ("", "", None)
        )
        endpoint = self._store.find(address, rank)
        return endpoint if endpoint is not None and endpoint.uid == uid else None
