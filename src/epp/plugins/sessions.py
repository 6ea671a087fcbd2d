"""Session affinity: sends a session's requests to the endpoint that served its earlier ones.

There are two strategies, as upstream. The client may carry a token that names the endpoint, or the picker
may keep a table of session ids. A token is only compared with the candidates, so a client cannot use one to
reach an endpoint that it could not reach otherwise.

A session that asks for a model which its endpoint lacks gets another endpoint for that model, and keeps the first.
"""

from base64 import b64encode
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import NonNegativeFloat, model_validator
from xxhash import xxh3_128_intdigest

from epp.plugin import (
    Context,
    Endpoint,
    Lease,
    Observer,
    Params,
    ReplicatedState,
    Request,
    Route,
    SessionSource,
    register,
)
from epp.plugins.handlers import Picks
from epp.plugins.identity import FromHeaders
from epp.plugins.params import HeaderName, existing_profile

MAX_SESSIONS = 100_000
_MAX_TOKEN_ENDPOINTS = 4


class TokenConfig(Params):
    header: HeaderName = ""


class IdSource(Params):
    header: HeaderName = ""
    attribute: str = ""

    @model_validator(mode="after")
    def _is_one_or_the_other(self) -> Self:
        if bool(self.header) == bool(self.attribute):
            raise ValueError("give either header or attribute")
        return self


class IdConfig(Params):
    sources: tuple[IdSource, ...] = ()
    eviction_ttl_seconds: NonNegativeFloat = 300
    eviction_sweep_seconds: NonNegativeFloat | None = None


class SessionParams(Params):
    strategy: Literal["encoded_endpoint_header", "session_id"] = "encoded_endpoint_header"
    profile_name: str = ""
    encoded_endpoint_header_config: TokenConfig | None = None
    session_id_config: IdConfig | None = None


def _warn_of_unused(params: SessionParams, context: Context) -> None:
    ids = params.session_id_config
    if params.strategy != "session_id":
        if ids:
            context.warn("has no effect unless strategy is session_id", "sessionIdConfig")
        return
    if params.encoded_endpoint_header_config:
        context.warn("has no effect, because strategy is session_id", "encodedEndpointHeaderConfig")
    if ids and ids.eviction_sweep_seconds is not None:
        context.warn("evictionSweepSeconds has no effect: a binding expires on time", "sessionIdConfig")


def _session_source(source: IdSource, context: Context) -> SessionSource:
    if source.header:
        return FromHeaders(source.header)
    # Upstream writes a producer's attribute as `<kind of data>/<plugin name>`. A plugin's type will do too.
    name = source.attribute.removeprefix("SessionIDDataKey/")
    name = next(iter(context.declared(name)), name)
    return context.plugin(name, SessionSource, "an agent-identity or a session-id-producer")


@dataclass(slots=True)
class _Turn:
    """One request of a session."""

    key: int | None = None
    """The hash of its session id, if it has one."""
    bound: Endpoint | None = None
    """The endpoint that the session is bound to, if that was a candidate."""
    picked: Endpoint | None = None
    is_destination: bool = True
    """False if `picked` runs another stage, such as the prefill."""


def _token_of(endpoint: Endpoint) -> str:
    return b64encode(f"{endpoint.namespace}/{endpoint.name}".encode()).decode()


def _lacks_model(endpoint: Endpoint, request: Request) -> bool:
    models = endpoint.models
    names = filter(None, (request.target_model, request.adapter))
    return models is not None and any(name not in models for name in names)


class _TokenStrategy:
    """The `encoded_endpoint_header` strategy. The client sends back base64 of the endpoint's `namespace/name`.

    A session that needs several endpoints for its models has a token for each, with commas between them.
    """

    def __init__(self, config: TokenConfig, pool: Mapping[str, Endpoint]) -> None:
        self._header = config.header or "x-session-token"
        self._pool = pool

    def find(self, request: Request, turn: _Turn, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        return next((endpoint for endpoint in self._named(request) if endpoint in endpoints), None)

    def routed(self, turn: _Turn, endpoint: Endpoint) -> None:
        pass

    def answered(self, request: Request, turn: _Turn, endpoint: Endpoint, headers: dict[str, str]) -> None:
        """Puts the endpoint in place of the one that the session had for this model, and keeps the others."""
        named = self._named(request)
        replaced = turn.bound or next((e for e in named if not _lacks_model(e, request)), None)
        kept = dict.fromkeys([*(endpoint if e is replaced else e for e in named), endpoint])
        headers[self._header] = ",".join(map(_token_of, list(kept)[-_MAX_TOKEN_ENDPOINTS:]))

    def failed(self, turn: _Turn) -> None:
        pass

    def _named(self, request: Request) -> list[Endpoint]:
        tokens = request.headers.get(self._header, "").split(",", _MAX_TOKEN_ENDPOINTS)
        return [endpoint for token in tokens if (endpoint := self._pool.get(token.strip()))]


class _TableStrategy:
    """The `session_id` strategy. A table has each session's endpoint and the time of its last request."""

    def __init__(self, config: IdConfig, context: Context) -> None:
        self._sources = [_session_source(source, context) for source in config.sources] or [
            FromHeaders("x-session-id")
        ]
        self._ttl_s = config.eviction_ttl_seconds or IdConfig().eviction_ttl_seconds
        self._clock = context.clock
        self._table: OrderedDict[int, tuple[Endpoint, float]] = context.shared(
            (_TableStrategy, context.name), OrderedDict
        )

    def find(self, request: Request, turn: _Turn, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        if not (session := next(filter(None, (s.session_id(request) for s in self._sources)), "")):
            return None
        turn.key = xxh3_128_intdigest(session.encode(errors="surrogatepass"))
        model = f"{request.target_model}:{request.adapter}".encode(errors="surrogatepass")
        model_key = turn.key ^ xxh3_128_intdigest(model)
        own, for_model = self._current(turn.key), self._current(model_key)
        if for_model or (own and own not in endpoints and _lacks_model(own, request)):
            turn.key, own = model_key, for_model
        return own if own in endpoints else None

    def routed(self, turn: _Turn, endpoint: Endpoint) -> None:
        """Binds a new session, or renews a binding. One request that went elsewhere does not move it."""
        self._bind(turn.key, turn.bound or endpoint)

    def answered(self, request: Request, turn: _Turn, endpoint: Endpoint, headers: dict[str, str]) -> None:
        """Moves the binding if the gateway used a fallback endpoint."""
        if endpoint is not turn.picked:
            self._bind(turn.key, endpoint)

    def failed(self, turn: _Turn) -> None:
        """Removes the binding, if this request made it."""
        key, table = turn.key, self._table
        if key is not None and turn.bound is None and key in table and table[key][0] is turn.picked:
            del table[key]

    def endpoint_of(self, key: int) -> Endpoint | None:
        return self._table[key][0] if key in self._table else None

    def adopt(self, key: int, endpoint: Endpoint | None, age_s: float) -> None:
        """Applies a binding that another replica made `age_s` seconds ago. None removes it."""
        if endpoint is None:
            self._table.pop(key, None)
        elif age_s <= self._ttl_s:
            self._bind(key, endpoint, age_s)

    def _current(self, key: int) -> Endpoint | None:
        endpoint, last_used = self._table.get(key, (None, 0.0))
        return endpoint if self._clock() - last_used <= self._ttl_s else None

    def _bind(self, key: int | None, endpoint: Endpoint, age_s: float = 0.0) -> None:
        if key is None:
            return
        table, now = self._table, self._clock()
        table[key] = endpoint, now - age_s
        table.move_to_end(key)
        # Removing up to two for each one added clears out expired sessions, with no sweep to stall the loop.
        for _ in range(2):
            if len(table) > MAX_SESSIONS or (table and now - next(iter(table.values()))[1] > self._ttl_s):
                table.popitem(last=False)


class Affinity(Observer):
    """What the scorer and the filter share: finding a session's endpoint, and recording where it went."""

    state_format = "session-binding/1"

    def __init__(self, params: SessionParams, context: Context) -> None:
        _warn_of_unused(params, context)
        self._profile = params.profile_name and existing_profile(context, params.profile_name, "profileName")
        self._by_token: dict[str, Endpoint] = {}
        self._strategy = (
            _TableStrategy(params.session_id_config or IdConfig(), context)
            if params.strategy == "session_id"
            else _TokenStrategy(params.encoded_endpoint_header_config or TokenConfig(), self._by_token)
        )

    def endpoint_added(self, endpoint: Endpoint) -> None:
        self._by_token[_token_of(endpoint)] = endpoint

    def endpoint_removed(self, endpoint: Endpoint) -> None:
        if self._by_token.get(token := _token_of(endpoint)) is endpoint:
            del self._by_token[token]

    def export_state(self, request: Request, endpoints: Sequence[Endpoint]) -> ReplicatedState | None:
        """The hash of the request's session id, with the session's endpoint if it has one."""
        turn: _Turn | None = request.state.get(self)
        if turn and turn.picked and turn.key is not None and isinstance(self._strategy, _TableStrategy):
            bound = self._strategy.endpoint_of(turn.key)
            return ReplicatedState(turn.key.to_bytes(16), [bound] if bound else [])
        return None

    def import_state(self, request: Request, state: ReplicatedState, age_s: float) -> None:
        # A binding to an endpoint that this replica has not discovered changes nothing.
        if isinstance(self._strategy, _TableStrategy) and None not in state.endpoints:
            self._strategy.adopt(int.from_bytes(state.data), next(iter(state.endpoints), None), age_s)

    def _bound_endpoint(self, request: Request, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        turn: _Turn = request.state.setdefault(self, _Turn())
        if turn.picked:
            # The route is chosen, and the question is only about fallbacks, so nothing is noted.
            turn = _Turn()
        bound = self._strategy.find(request, turn, endpoints)
        turn.bound = bound or turn.bound
        return bound

    def route_chosen(self, request: Request, picks: Picks, route: Route) -> None:
        picked = picks.get(self._profile) if self._profile else route.targets
        # `GET /v1/models` is not part of a conversation, so it must not bind or move a session.
        if picked and request.is_inference and (turn := request.state.get(self)):
            turn.picked, turn.is_destination = picked[0], picked is route.targets
            self._strategy.routed(turn, picked[0])

    def responded(self, lease: Lease, served: str | None, headers: dict[str, str]) -> None:
        turn: _Turn | None = lease.request.state.get(self)
        if turn is None or turn.picked is None:
            return
        if lease.status >= 500:
            self._strategy.failed(turn)
        else:
            endpoint = lease.endpoint if turn.is_destination else turn.picked
            self._strategy.answered(lease.request, turn, endpoint, headers)


@register("session-affinity-scorer")
class SessionScorer(Affinity):
    """Prefers the endpoint that served the request's session."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        bound = self._bound_endpoint(request, endpoints)
        return [float(e is bound) for e in endpoints]


@register("session-affinity-filter")
class SessionFilter(Affinity):
    """Keeps only the endpoint that served the request's session, if it is a candidate."""

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        bound = self._bound_endpoint(request, endpoints)
        return endpoints if bound is None else [bound]
