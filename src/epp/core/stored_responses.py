"""Which endpoint holds each stored response, so that a request that continues one can go there."""

from xxhash import xxh3_64_intdigest

from epp.core.datastore import Datastore
from epp.core.types import Endpoint

_MAX_RESPONSES = 200_000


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
