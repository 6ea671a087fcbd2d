"""Decodes the payload of a message: MessagePack `[time, events, rank]`.

Each event is a map in newer engines, and an array of the same fields in older ones. Fields that are not
declared here, the token ids among them, are skipped unread.
"""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import Annotated, Generic, TypeVar

from msgspec import DecodeError, Meta, Raw, Struct
from msgspec.msgpack import Decoder

MAX_BYTES = 2 << 20
"""A step that computes 8,192 tokens and evicts as many makes about 70 KB."""
PART_BYTES = 32 << 10
"""A larger payload is decoded in parts of this size, so that tokens can pass between them."""
_MAX_EVENTS = 1 << 15
_MAX_HASHES = 1 << 14
"""In one event: a prompt of 262,144 tokens, in blocks of 16."""
_ERRORS = DecodeError, RecursionError, UnicodeDecodeError

E = TypeVar("E")
Hash = int | Annotated[bytes, Meta(max_length=64)]
Hashes = Annotated[list[Hash], Meta(max_length=_MAX_HASHES)]
Small = Annotated[int, Meta(ge=0, le=1 << 20)]


class Stored(Struct, tag="BlockStored", gc=False):
    block_hashes: Hashes
    parent_block_hash: Hash | None = None
    block_size: Small | None = None
    medium: str | None = None
    group_idx: Small | None = None
    kv_cache_spec_kind: str | None = None
    session_id: str | None = None


class Removed(Struct, tag="BlockRemoved", gc=False):
    block_hashes: Hashes
    medium: str | None = None
    group_idx: Small | None = None


class Cleared(Struct, tag="AllBlocksCleared", gc=False):
    pass


class StoredArray(Struct, tag="BlockStored", array_like=True, gc=False):
    block_hashes: Hashes
    parent_block_hash: Hash | None = None
    token_ids: Raw = Raw()
    block_size: Small | None = None
    lora_id: Raw = Raw()
    medium: str | None = None
    lora_name: Raw = Raw()
    """SGLang has a map of metadata here, and no field after it."""
    extra_keys: Raw = Raw()
    group_idx: Small | None = None
    kv_cache_spec_kind: str | None = None


class RemovedArray(Removed, tag="BlockRemoved", array_like=True):
    pass


class ClearedArray(Cleared, tag="AllBlocksCleared", array_like=True):
    pass


class Unread(Enum):
    """Stands for an event that was dropped."""

    UNKNOWN = "unknown"
    MALFORMED = "malformed"


class _Batch(Struct, Generic[E], array_like=True, gc=False):
    time: float
    events: Annotated[list[E], Meta(max_length=_MAX_EVENTS)]
    rank: Small | None = None


class _Name(Struct):
    type: str


class _NameArray(_Name, array_like=True):
    pass


Event = Stored | StoredArray | Removed | Cleared | Unread

_MAP_BATCH = Decoder(_Batch[Stored | Removed | Cleared])
_ARRAY_BATCH = Decoder(_Batch[StoredArray | RemovedArray | ClearedArray])
_RAW_BATCH = Decoder(_Batch[Raw])
_MAP = Decoder(Stored | Removed | Cleared), Decoder(_Name)
_ARRAY = Decoder(StoredArray | RemovedArray | ClearedArray), Decoder(_NameArray)
_MAP_MARKERS = frozenset([*range(0x80, 0x90), 0xDE, 0xDF])
_NAMES = "BlockStored", "BlockRemoved", "AllBlocksCleared"


def decode(payload: bytes) -> tuple[int | None, Iterable[list[Event]]] | None:
    """The rank, and the events in parts that are decoded as they are asked for. None if it is no batch."""
    if len(payload) <= PART_BYTES:
        try:
            # A wrong guess at the encoding only leads to the slower way below.
            batch = (_MAP_BATCH if payload.find(b"type", 0, 24) > 0 else _ARRAY_BATCH).decode(payload)
            return batch.rank, (batch.events,)  # type: ignore[return-value]
        except _ERRORS:
            pass
    try:
        raw = _RAW_BATCH.decode(payload)
    except _ERRORS:
        return None
    return raw.rank, _parts(raw.events)


def _parts(events: list[Raw]) -> Iterator[list[Event]]:
    part: list[Event] = []
    size = PART_BYTES  # The first part is empty, since finding the events may have taken a while.
    for raw in events:
        # An event of one byte costs about as much to read as one of a hundred.
        if (size := size + max(128, len(raw))) > PART_BYTES:
            yield part
            part, size = [], len(raw)
        part.append(_event(raw))
    yield part


def _event(raw: Raw) -> Event:
    whole, name = _MAP if memoryview(raw)[0] in _MAP_MARKERS else _ARRAY
    try:
        event: Event = whole.decode(raw)
        return event
    except _ERRORS:
        pass
    try:
        return Unread.MALFORMED if name.decode(raw).type in _NAMES else Unread.UNKNOWN
    except _ERRORS:
        return Unread.MALFORMED
