"""Turns a booking and its plugins' state into events, and events back into a request and plugins' state.

Plugins are asked through the role `Replicated`. Version 1 of the messages has fields of their own for three
formats of state, which the functions at the end translate. Any other format goes in `Booked.states`.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from typing import Annotated, Any, NamedTuple, TypedDict

import msgspec

from epp.apis.parse import set_api
from epp.core.booking import Booking
from epp.core.datastore import Datastore
from epp.core.guard import Named
from epp.core.router import Router
from epp.core.types import Endpoint, Request
from epp.plugin.roles import Replicated, ReplicatedState
from epp.replication.messages import (
    MAX_BLOCKS,
    MAX_COUNT,
    MAX_NAME,
    MAX_PARTS,
    MAX_STATE_BYTES,
    Blocks,
    Booked,
    Claim,
    EndpointRef,
    PluginState,
    PromptKeys,
    Session,
    encode,
    ref_of,
)

_SESSION_FORMAT = "session-binding/1"
"""State in this format travels as a `Session` event, and not as part of a booking."""


def encode_booking(serial: int, booking: Booking) -> Booked:
    """The event that tells other replicas of a booking."""
    request, stages = booking.request, [("", booking.lease.endpoint), *booking.route.stages.items()]
    event = Booked(
        serial,
        [Claim(_name(stage), ref_of(endpoint), None, []) for stage, endpoint in stages[:MAX_PARTS]],
        request.api,
        _name(request.target_model),
        request.body_bytes,
        request.prompt_bytes,
        len(request.prompts),
        plausible(request.max_tokens),
        request.tokenized,
        request.has_media,
        [],
        [],
        kv_session=request.kv_session,
    )
    if booking.lease.endpoint.rank or (len(stages) > 1 and any(endpoint.rank for _, endpoint in stages)):
        event.ranks = [endpoint.rank for _, endpoint in stages[:MAX_PARTS]]
    _ask_plugins(booking, _export_state, event)
    return event


def encode_sessions(booking: Booking) -> list[Session]:
    """The events that say where the request's sessions are now bound."""
    events: list[Session] = []
    _ask_plugins(booking, _export_session, events)
    return events


def decode_booking(event: Booked, router: Router, age_s: float) -> Request:
    """The request to book for another replica. A plugin that the sender lacks gets no state for it."""
    request = Request(
        arrived=router.clock(),
        body_bytes=event.body_bytes,
        model=event.model,
        target_model=event.model,
        tokenized=event.tokenized,
        has_media=event.has_media,
        max_tokens=event.max_tokens,
        remote_bytes=event.prompt_bytes,
        kv_session=event.kv_session,
    )
    set_api(request, event.api)
    for named in router.policy.with_role(Replicated):
        router.guard.call(
            "Replicated", named, _import_state, (named, event, router.store, request, age_s), None
        )
    return request


def decode_session(event: Session, router: Router, age_s: float) -> None:
    """Gives a binding to the plugin of the same name. The event does not say which request made it."""
    for named in router.policy.with_role(Replicated):
        if named.name == event.plugin:
            router.guard.call("Replicated", named, _import_session, (named, event, router.store, age_s), None)


def find(store: Datastore, ref: EndpointRef, rank: int | None) -> Endpoint | None:
    """This replica's object for an endpoint. A new pod at the same address is not it."""
    address, uid = ref
    endpoint = store.find(address, rank)
    return endpoint if endpoint is not None and endpoint.uid == uid else None


def plausible(count: int | None) -> int | None:
    """A count that a client or a model server gave, or None if a message could not carry it."""
    return count if count is not None and 0 <= count <= MAX_COUNT else None


def _name(text: str) -> str:
    # JSON can spell half a surrogate pair, and MessagePack cannot.
    return text[:MAX_NAME].encode(errors="replace").decode()


def _ask_plugins(booking: Booking, export: Callable[..., None], into: object) -> None:
    """Asks the plugins that routed the request, even if the config has been reloaded since."""
    events, endpoints = booking.events, (booking.lease.endpoint, *booking.route.stages.values())[:MAX_PARTS]
    for named in events.policy.with_role(Replicated) if events.policy else ():
        events.guard.call("Replicated", named, export, (named, booking.request, endpoints, into), None)


# All that follows runs under the guard. An error is a fault of that plugin, and costs only its state.


def _export_state(
    named: Named[Replicated], request: Request, endpoints: Sequence[Endpoint], event: Booked
) -> None:
    plugin = named.plugin
    if plugin.state_format != _SESSION_FORMAT and (state := plugin.export_state(request, endpoints)):
        _FIELDS.get(plugin.state_format, _OTHER_FORMATS).write(event, named, state)


def _import_state(
    named: Named[Replicated], event: Booked, store: Datastore, request: Request, age_s: float
) -> None:
    if state := _FIELDS.get(named.plugin.state_format, _OTHER_FORMATS).read(event, named, store):
        named.plugin.import_state(request, state, age_s)


def _export_session(
    named: Named[Replicated], request: Request, endpoints: Sequence[Endpoint], events: list[Session]
) -> None:
    plugin = named.plugin
    if plugin.state_format == _SESSION_FORMAT and (state := plugin.export_state(request, endpoints)):
        bound = next(iter(state.endpoints), None)
        events.append(
            Session(named.name, state.data, ref_of(bound) if bound else None, bound.rank if bound else None)
        )


def _import_session(named: Named[Replicated], event: Session, store: Datastore, age_s: float) -> None:
    if named.plugin.state_format == _SESSION_FORMAT:
        state = ReplicatedState(event.key, [find(store, event.place, event.rank)] if event.place else [])
        named.plugin.import_state(Request(), state, age_s)


# Where each format of state goes in a `Booked` event.


def _claimed(event: Booked, store: Datastore) -> list[Endpoint | None]:
    return [find(store, claim.place, event.rank(i)) for i, claim in enumerate(event.claims)]


def _write_cost(event: Booked, named: Named[Replicated], state: ReplicatedState) -> None:
    event.chains = [PromptKeys(keys, sizes) for keys, sizes in state.data["hashes"][:MAX_PARTS]]
    for claim, cached_bytes in zip(event.claims, state.data["cached_bytes"], strict=True):
        claim.cached_bytes = cached_bytes
    # What has no field of its own goes with the other formats. Most requests have none of it.
    implied = {
        "sequences": event.prompts or 1,
        "prompts": event.prompts or 1,
        "media_items": 0,
        "prefills": True,
    }
    rest = {key: value for key, value in state.data.items() if key not in ("hashes", "cached_bytes")}
    if rest != implied:
        _write_other(event, named, ReplicatedState(rest))


def _read_cost(event: Booked, named: Named[Replicated], store: Datastore) -> ReplicatedState:
    """There is one cost model, so its name does not matter. A sender without one still gives a batch's size."""
    data = {
        "sequences": event.prompts or 1,
        "hashes": [(prompt.keys, prompt.sizes) for prompt in event.chains],
        "cached_bytes": [claim.cached_bytes for claim in event.claims],
    }
    if event.states and (rest := _read_other(event, named, store)):
        data |= _cost_extras(rest.data)
    return ReplicatedState(data, _claimed(event, store))


def _cost_extras(data: object) -> dict[str, Any]:
    """Checks what came with no schema, since a bad count would spoil the load until its request ends."""
    return dict(msgspec.convert(data, _CostExtras))


class _CostExtras(TypedDict, total=False):
    sequences: Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
    prompts: Annotated[int, msgspec.Meta(ge=1, le=MAX_COUNT)]
    media_items: Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]
    prefills: bool
    targets_s: list[Annotated[float, msgspec.Meta(gt=0)] | None]


def _write_blocks(event: Booked, named: Named[Replicated], state: ReplicatedState) -> None:
    if len(event.blocks) < MAX_PARTS:
        event.blocks.append(
            Blocks(named.name, state.data["block_bytes"], list(state.data["hashes"][:MAX_BLOCKS]))
        )
        for claim, held in zip(event.claims, state.data["held_blocks"], strict=True):
            claim.held_blocks.append(held)


def _read_blocks(event: Booked, named: Named[Replicated], store: Datastore) -> ReplicatedState | None:
    for i, blocks in enumerate(event.blocks):
        if blocks.plugin == named.name:
            held = [claim.held_blocks[i] if i < len(claim.held_blocks) else 0 for claim in event.claims]
            data = {"block_bytes": blocks.block_bytes, "hashes": blocks.hashes, "held_blocks": held}
            return ReplicatedState(data, _claimed(event, store))
    return None


def _write_other(event: Booked, named: Named[Replicated], state: ReplicatedState) -> None:
    if len(event.states) == MAX_PARTS:
        raise ValueError(f"a request can carry the state of only {MAX_PARTS} plugins")
    if len(data := encode(state.data)) > MAX_STATE_BYTES:
        raise ValueError(f"exported {len(data)} bytes of state, and the limit is {MAX_STATE_BYTES}")
    refs = [ref_of(endpoint) if endpoint else None for endpoint in state.endpoints]
    ranks = [endpoint.rank if endpoint else None for endpoint in state.endpoints]
    entry = PluginState(named.name, named.plugin.state_format, data, refs, ranks if any(ranks) else None)
    # Checked as a reader will check it, because an entry that is invalid would cost it the whole booking.
    event.states.append(_state_decoder.decode(encode(entry)))


def _read_other(event: Booked, named: Named[Replicated], store: Datastore) -> ReplicatedState | None:
    for entry in event.states:
        if (entry.plugin, entry.format) == (named.name, named.plugin.state_format):
            endpoints = [
                find(store, ref, rank) if ref else None
                for ref, rank in zip(entry.endpoints, entry.ranks or repeat(None), strict=False)
            ]
            return ReplicatedState(msgspec.msgpack.decode(entry.data), endpoints)
    return None


class _Fields(NamedTuple):
    write: Callable[[Booked, Named[Replicated], ReplicatedState], None]
    read: Callable[[Booked, Named[Replicated], Datastore], ReplicatedState | None]


_FIELDS = {
    "cost-estimate/1": _Fields(_write_cost, _read_cost),
    "prefix-blocks/1": _Fields(_write_blocks, _read_blocks),
}
_OTHER_FORMATS = _Fields(_write_other, _read_other)
_state_decoder = msgspec.msgpack.Decoder(PluginState)
