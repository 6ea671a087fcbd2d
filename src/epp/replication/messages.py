"""What replicas tell each other, as MessagePack. It holds sizes, hashes and model names, and no prompt text.

A reader ignores fields and kinds of event that it does not know, so a release may add either. `VERSION`
changes only with the meaning of something that exists, and replicas of different versions ignore each other.
"""

from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct
from msgspec.structs import astuple

from epp.core.types import Endpoint

VERSION = 1
MAX_BYTES = 4 << 20
"""A larger message is refused unread."""
UNSEEN_STATUS = 1
"""In `Ended`, marks a request whose response the gateway did not show. HTTP has no such status."""
MAX_NAME = 256
MAX_COUNT = 1 << 40
MAX_BLOCKS = 16384
MAX_PARTS = 16
"""The most endpoints, prompts or plugins in one booking."""
MAX_STATE_BYTES = 8 << 10
"""The most that one plugin may add to a booking, once it is encoded."""

Name = Annotated[str, Meta(max_length=MAX_NAME)]
Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)]
Hash = Annotated[int, Meta(ge=0)]
Hashes = Annotated[list[Hash], Meta(max_length=MAX_BLOCKS)]
EndpointRef = tuple[str, str]
"""An endpoint's address and UID."""
Rank = Annotated[int, Meta(ge=0)] | None
"""Follows a reference to one of several ranks behind a port. A reader that ignores it finds the whole port."""


def ref_of(endpoint: Endpoint) -> EndpointRef:
    return endpoint.address, endpoint.uid


class PromptKeys(Struct, array_like=True):
    """One prompt's hashes in the cost model, and the bytes that each stands for."""

    keys: Hashes
    sizes: list[Annotated[int, Meta(ge=0, le=1 << 24)]]

    def __post_init__(self) -> None:
        if len(self.keys) != len(self.sizes):
            raise ValueError("each key needs a size")


class Blocks(Struct, array_like=True):
    """A request's block hashes in one of upstream's prefix producers."""

    plugin: str
    block_bytes: Count
    hashes: Hashes


class Claim(Struct, array_like=True):
    """One endpoint that works on a request, and how much of it the sender believed to be cached there."""

    stage: Name
    place: EndpointRef
    cached_bytes: Count | None
    held_blocks: list[Count]
    """One for each of `Booked.blocks`."""


class PluginState(Struct, array_like=True):
    """What a plugin exported, in a format that has no fields of its own in `Booked`."""

    plugin: Name
    format: Name
    data: Annotated[bytes, Meta(max_length=MAX_STATE_BYTES)]
    """MessagePack, which is decoded only for a plugin of this name and format."""
    endpoints: Annotated[list[EndpointRef | None], Meta(max_length=MAX_PARTS)]
    ranks: Annotated[list[Rank], Meta(max_length=MAX_PARTS)] | None = None


class Booked(Struct, array_like=True, tag=0):
    """The sender routed a request."""

    serial: Count
    """Counts the sender's bookings. Later events name the booking by it."""
    claims: Annotated[list[Claim], Meta(min_length=1, max_length=MAX_PARTS)]
    """The destination is first."""
    api: Name
    model: Name
    body_bytes: Count
    prompt_bytes: Count
    prompts: Count
    max_tokens: Count | None
    tokenized: bool
    has_media: bool
    chains: Annotated[list[PromptKeys], Meta(max_length=MAX_PARTS)]
    blocks: Annotated[list[Blocks], Meta(max_length=MAX_PARTS)]
    states: Annotated[list[PluginState], Meta(max_length=MAX_PARTS)] = []
    """The first release of version 1 lacks this field and those after it, and ignores them."""
    ranks: Annotated[list[Rank], Meta(max_length=MAX_PARTS)] = []
    """One for each claim, or none if all are 0."""
    kv_session: Hash = 0

    def rank(self, claim: int) -> int | None:
        return self.ranks[claim] if claim < len(self.ranks) else None


class FirstToken(Struct, array_like=True, tag=1):
    serial: Count


class Ended(Struct, array_like=True, tag=2):
    serial: Count
    complete: bool
    status: Count = 0
    chunks: Count = 0
    prompt_tokens: Count | None = None
    output_tokens: Count | None = None
    cached_tokens: Count | None = None
    streamed_tokens: Count = 0
    """The sender's estimate, for a stream that gave no final count. The first release of version 1 ignores it."""


class Session(Struct, array_like=True, tag=3):
    """A session, named by the hash of its id, is bound to an endpoint."""

    plugin: str
    key: Annotated[bytes, Meta(min_length=16, max_length=16)]
    place: EndpointRef | None
    """None removes the binding."""
    rank: Rank = None


class StoredResponse(Struct, array_like=True, tag=4):
    """An endpoint holds the stored response whose id has this hash."""

    key: Hash
    place: EndpointRef
    rank: Rank = None


class Prefilled(Struct, array_like=True, tag=5):
    """The earlier stages are over, though no first token was seen."""

    serial: Count


Event = Booked | FirstToken | Ended | Session | StoredResponse | Prefilled
_KINDS = 6


class Message(Struct):
    version: int


class Batch(Message):
    """An entry of the pool's stream."""

    sender: Annotated[str, Meta(min_length=1, max_length=64)]
    number: Count
    """Counts the sender's batches, so that a reader can tell a repeat."""
    waited: Annotated[float, Meta(ge=0, le=MAX_COUNT)]
    """The seconds that its first event had waited when it was sent."""
    events: list[Raw]


class Snapshot(Message):
    """The sender's open bookings. Any other with a serial below `issued` has ended."""

    issued: Count
    waiting: list[Count]
    streaming: list[Count]
    prefilled: list[Count] = []
    """Those of `waiting` whose earlier stages are over."""


class OpenBookings(Message):
    """The `Booked` event of each booking in a `Snapshot`, for a reader that has missed some."""

    events: list[Raw]


class BadMessage(Exception):
    def __init__(self, reason: str, detail: object) -> None:
        super().__init__(str(detail)[:200])
        self.reason = reason
        """`version` or `invalid`."""


M = TypeVar("M", bound=Message)

encode = msgspec.msgpack.Encoder().encode
_events = msgspec.msgpack.Decoder[Event](Event)
_ERRORS = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


def encode_event(event: Event) -> Raw:
    """Leaves out the fields that the first release lacks while they are empty. msgspec would write them."""
    if isinstance(event, Booked) and not event.kv_session:
        unused = 1 if event.ranks else 2 if event.states else 3
    elif (isinstance(event, Session | StoredResponse) and not event.rank) or (
        isinstance(event, Ended) and not event.streamed_tokens
    ):
        unused = 1
    else:
        return Raw(encode(event))
    return Raw(encode((event.__struct_config__.tag, *astuple(event)[:-unused])))


def decode(data: bytes, kind: type[M]) -> M:
    """Validates a message, or raises `BadMessage`."""
    if len(data) > MAX_BYTES:
        raise BadMessage("invalid", f"it has {len(data)} bytes")
    try:
        if (version := msgspec.msgpack.decode(data, type=Message).version) != VERSION:
            raise BadMessage("version", f"its format is version {version}, and ours is {VERSION}")
        return msgspec.msgpack.decode(data, type=kind)
    except _ERRORS as error:
        raise BadMessage("invalid", error) from None


def decode_event(data: Raw) -> Event | None:
    """Validates an event, or raises `BadMessage`. Returns None for a kind that a later release added."""
    try:
        try:
            return _events.decode(data)
        except msgspec.ValidationError:
            if msgspec.msgpack.decode(data, type=_Kind).tag >= _KINDS:
                return None
            raise
    except _ERRORS as error:
        raise BadMessage("invalid", error) from None


class _Kind(Struct, array_like=True):
    tag: int
