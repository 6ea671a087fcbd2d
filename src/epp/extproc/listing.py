"""Answers `GET /v1/models` for the whole pool.

The request still goes to one model server, so that server decides whether the client may see any list.
"""

import json

from epp.apis.model_list import entries_of, model_list
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.types import Request
from epp.extproc import replies

_MAX_BYTES = 1 << 20


def asks_for_models(request: Request) -> bool:
    path = request.path.partition("?")[0].rstrip("/")
    return (
        path.endswith("/v1/models")
        and request.headers.get(":method", "GET") == "GET"
        and not request.body_bytes
    )


class ModelListing:
    """Replaces one server's model list with the pool's. A response that is no such list passes unchanged."""

    def __init__(self, store: Datastore, booking: Booking) -> None:
        self._store = store
        self._endpoint = booking.lease.endpoint
        self._held: bytearray | None = bytearray()

    def feed(self, chunk: bytes) -> bytes:
        if self._held is None:
            return chunk
        self._held += chunk
        if self._held[:64].lstrip()[:1] not in b"{":
            return self.flush()
        try:
            # Reply as soon as the JSON is whole: if the proxy hides trailers, the body's end is never shown.
            document = json.loads(self._held) if chunk.rstrip().endswith(b"}") else None
        except (ValueError, RecursionError):
            document = None
        if document is not None and (own := entries_of(document)) is not None:
            self._held = None
            return json.dumps(document | {"data": model_list(self._store, own, self._endpoint)}).encode()
        return self.flush() if document is not None or len(self._held) > _MAX_BYTES else b""

    def flush(self) -> bytes:
        held, self._held = self._held or b"", None
        return bytes(held)

    def immediate_reply(self) -> bytes | None:
        """A whole reply, for a proxy that shows no response bodies. None if the server's own list is unknown."""
        if self._endpoint.models is None:
            return None
        document = {"object": "list", "data": model_list(self._store, (), self._endpoint)}
        return replies.answer(200, document, {}, "epp_model_list")
