"""Reads a server's `/v1/models`, and makes the whole pool's."""

from collections.abc import Iterable, Mapping
from typing import Any

from epp.core.datastore import Datastore
from epp.core.types import Endpoint

Entry = Mapping[str, Any]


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
