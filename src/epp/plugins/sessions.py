"""Upstream's session affinity. A client's token or id is only ever compared with the candidates."""

from base64 import b64decode, b64encode
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

from pydantic import NonNegativeFloat, model_validator
from xxhash import xxh3_128_intdigest

from epp.plugin import Context, Endpoint, Lease, Observer, Params, Request, Route, SessionSource, register
from epp.plugins.handlers import Picks
from epp.plugins.identity import FromHeaders
from epp.plugins.params import HeaderName, existing_profile

MAX_SESSIONS = 100_000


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

    def _build(self, context: Context) -> SessionSource:
        if self.header:
            return FromHeaders(self.header)
        # Upstream writes a producer's attribute as `<kind of data>/<plugin name>`.
        name = self.attribute.removeprefix("SessionIDDataKey/")
        name = next(iter(context.declared(name)), name)
        return context.plugin(name, SessionSource, "an agent-identity or a session-id-producer")


class IdConfig(Params):
    sources: tuple[IdSource, ...] = ()
    eviction_ttl_seconds: NonNegativeFloat = 300
    eviction_sweep_seconds: NonNegativeFloat | None = None


class SessionParams(Params):
    strategy: Literal["encoded_endpoint_header", "session_id"] = "encoded_endpoint_header"
    profile_name: str = ""
    encoded_endpoint_header_config: TokenConfig | None = None
    session_id_config: IdConfig | None = None

    def _caveats(self) -> dict[str, str]:
        ids, caveats = self.session_id_config, {}
        if self.strategy != "session_id":
            return {"sessionIdConfig": "has no effect unless strategy is session_id"} if ids else {}
        if self.encoded_endpoint_header_config:
            caveats["encodedEndpointHeaderConfig"] = "has no effect, because strategy is session_id"
        if ids and ids.eviction_sweep_seconds is not None:
            caveats["sessionIdConfig"] = "evictionSweepSeconds has no effect: a binding expires on time"
        return caveats


@dataclass(slots=True)
class _Turn:
    """One request of a session."""

    key: int | None = None
    bound: Endpoint | None = None
    """Where the session is, if that endpoint was a candidate."""
    picked: Endpoint | None = None
    is_destination: bool = True


class _Tokens:
    """The client holds the state: base64 of the endpoint's `namespace/name`."""

    def __init__(self, config: TokenConfig) -> None:
        self._header = config.header or "x-session-token"

    def find(self, request: Request, turn: _Turn, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        try:
            wanted = b64decode(request.headers.get(self._header, "").strip(), validate=True).decode()
        except ValueError:
            return None
        namespace, _, name = wanted.partition("/")
        return next((e for e in endpoints if e.name == name and e.namespace == namespace), None)

    def routed(self, turn: _Turn, endpoint: Endpoint) -> None:
        pass

    def answered(self, turn: _Turn, endpoint: Endpoint, headers: dict[str, str]) -> None:
        headers[self._header] = b64encode(f"{endpoint.namespace}/{endpoint.name}".encode()).decode()

    def failed(self, turn: _Turn) -> None:
        pass


class _Bindings:
    """We hold the state: for the hash of each session id, its endpoint and when it was last used."""

    def __init__(self, config: IdConfig, context: Context) -> None:
        self._sources = [source._build(context) for source in config.sources] or [FromHeaders("x-session-id")]
        self._ttl = config.eviction_ttl_seconds or IdConfig().eviction_ttl_seconds
        self._clock = context.clock
        self._table: OrderedDict[int, tuple[Endpoint, float]] = context.shared(
            (_Bindings, context.name), OrderedDict
        )

    def find(self, request: Request, turn: _Turn, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        if not (session := next(filter(None, (s.session_id(request) for s in self._sources)), "")):
            return None
        turn.key = xxh3_128_intdigest(session.encode(errors="surrogatepass"))
        endpoint, used = self._table.get(turn.key, (None, 0.0))
        return endpoint if endpoint in endpoints and self._clock() - used <= self._ttl else None

    def routed(self, turn: _Turn, endpoint: Endpoint) -> None:
        """A session that other scorers sent elsewhere this once keeps its home."""
        self._bind(turn.key, turn.bound or endpoint)

    def answered(self, turn: _Turn, endpoint: Endpoint, headers: dict[str, str]) -> None:
        if endpoint is not turn.picked:
            self._bind(turn.key, endpoint)

    def failed(self, turn: _Turn) -> None:
        """Takes back the binding that this request made."""
        key, table = turn.key, self._table
        if key is not None and turn.bound is None and key in table and table[key][0] is turn.picked:
            del table[key]

    def home(self, key: int) -> Endpoint | None:
        return self._table[key][0] if key in self._table else None

    def adopt(self, key: int, endpoint: Endpoint | None, age: float) -> None:
        """Another replica bound the session so many seconds ago, or took its binding back."""
        if endpoint is None:
            self._table.pop(key, None)
        elif age <= self._ttl:
            self._bind(key, endpoint, age)

    def _bind(self, key: int | None, endpoint: Endpoint, age: float = 0.0) -> None:
        if key is None:
            return
        table, now = self._table, self._clock()
        table[key] = endpoint, now - age
        table.move_to_end(key)
        # Dropping two for each one added empties the table of old sessions, and never stalls the loop.
        for _ in range(2):
            if len(table) > MAX_SESSIONS or (table and now - next(iter(table.values()))[1] > self._ttl):
                table.popitem(last=False)


class Affinity(Observer):
    def __init__(self, params: SessionParams, context: Context) -> None:
        self.name = context.name
        self._profile = params.profile_name and existing_profile(context, params.profile_name, "profileName")
        self._strategy = (
            _Bindings(params.session_id_config or IdConfig(), context)
            if params.strategy == "session_id"
            else _Tokens(params.encoded_endpoint_header_config or TokenConfig())
        )

    def binding(self, request: Request) -> tuple[int, Endpoint | None] | None:
        """The hash of the request's session id and its home, for other replicas to `adopt`."""
        turn: _Turn | None = request.state.get(self)
        if turn and turn.picked and turn.key is not None and isinstance(self._strategy, _Bindings):
            return turn.key, self._strategy.home(turn.key)
        return None

    def adopt(self, key: int, endpoint: Endpoint | None, age: float) -> None:
        if isinstance(self._strategy, _Bindings):
            self._strategy.adopt(key, endpoint, age)

    def _home(self, request: Request, endpoints: Sequence[Endpoint]) -> Endpoint | None:
        turn: _Turn = request.state.setdefault(self, _Turn())
        home = self._strategy.find(request, turn, endpoints)
        turn.bound = home or turn.bound
        return home

    def route_chosen(self, request: Request, picks: Picks, route: Route) -> None:
        picked = picks.get(self._profile) if self._profile else route.targets
        # `GET /v1/models` is no turn of a conversation, and must not move one.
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
            self._strategy.answered(turn, lease.endpoint if turn.is_destination else turn.picked, headers)


@register("session-affinity-scorer")
class SessionScorer(Affinity):
    """Prefers the endpoint that served the request's session."""

    def score(self, request: Request, endpoints: Sequence[Endpoint]) -> list[float]:
        home = self._home(request, endpoints)
        return [float(e is home) for e in endpoints]


@register("session-affinity-filter")
class SessionFilter(Affinity):
    """Keeps only the endpoint that served the request's session, if it is a candidate."""

    def filter(self, request: Request, endpoints: Sequence[Endpoint]) -> Sequence[Endpoint]:
        home = self._home(request, endpoints)
        return endpoints if home is None else [home]
