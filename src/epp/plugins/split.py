"""Split serving. A request goes to its decode pod, whose sidecar calls the pods that our headers name."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from epp.plugin import (
    Code,
    Context,
    Counter,
    Decider,
    Endpoint,
    Observer,
    Params,
    Rejected,
    Request,
    Route,
    register,
)
from epp.plugins.deciders import PREFIX_DECIDER, AlwaysDecider
from epp.plugins.handlers import Picks, Run, through_port
from epp.plugins.params import PEER, existing_profile

DISAGG_HANDLER = "disagg-profile-handler"
PD_HANDLER = "pd-profile-handler"
_DECISIONS = "disagg_decisions_total"
_HEADER_HANDLERS = ("disagg-headers-handler", "prefill-header-handler")


def add_stages(route: Route, prefill: Sequence[Endpoint], encode: Sequence[Endpoint]) -> None:
    """Adds pods to the route both as stages, which are booked, and as the headers that the sidecar reads."""
    stages, headers = dict(route.stages), dict(route.headers)
    if prefill:
        stages["prefill"] = prefill[0]
        headers["x-prefiller-host-port"] = prefill[0].address
    if encode:
        stages |= {f"encode-{i}" if i > 1 else "encode": e for i, e in enumerate(encode, 1)}
        headers["x-encoder-hosts-ports"] = ",".join(e.address for e in encode)
    route.stages, route.headers = stages, headers


def decision_counter(context: Context, name: str = _DECISIONS) -> Counter:
    help = "Routed requests, by the stages that were given pods of their own."
    return context.counter(name, help, ("plugin_type", "decision_type", "model_name"))


def _run_optional(run: Run, profile: str) -> Sequence[Endpoint]:
    """Runs a stage's profile. If a plugin in it fails, nothing is picked and the decode pod does the stage."""
    try:
        return run(profile)
    except Rejected as error:
        if error.code is not Code.INTERNAL:
            raise
        return ()


class Profiles(Params):
    decode: str = ""
    prefill: str = ""
    encode: str = ""


class Deciders(Params):
    prefill: str = ""
    encode: str = ""


class DisaggParams(Params):
    profiles: Profiles = Profiles()
    deciders: Deciders = Deciders()
    stage_order: Literal["decode-first", "prefill-first"] = "decode-first"
    decode_profile: str = ""
    prefill_profile: str = ""
    encode_profile: str = ""
    prefill_decider_plugin_name: str = ""
    decider_plugin_name: str = ""
    encode_decider_plugin_name: str = ""

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        nested = {"profiles", "deciders"}
        if self.model_fields_set & nested and self.model_fields_set - nested - {"stage_order"}:
            raise ValueError("mixes profiles or deciders with the older, flat parameters; keep one form")
        if self.stage_order == "prefill-first" and self.stage_deciders().prefill:
            raise ValueError("prefill-first prefills every request elsewhere; remove the prefill decider")
        return self

    def stage_profiles(self) -> Profiles:
        return Profiles(
            decode=self.profiles.decode or self.decode_profile or "decode",
            prefill=self.profiles.prefill or self.prefill_profile or "prefill",
            encode=self.profiles.encode or self.encode_profile or "encode",
        )

    def stage_deciders(self) -> Deciders:
        return Deciders(
            prefill=self.deciders.prefill or self.prefill_decider_plugin_name or self.decider_plugin_name,
            encode=self.deciders.encode or self.encode_decider_plugin_name,
        )


@register(DISAGG_HANDLER)
class DisaggHandler:
    """Picks a decode pod, and prefill and encode pods if their deciders agree."""

    _type = DISAGG_HANDLER
    _counter_name = _DECISIONS

    def __init__(self, params: DisaggParams, context: Context) -> None:
        profiles, deciders = params.stage_profiles(), params.stage_deciders()
        self._decode = existing_profile(context, profiles.decode, "the decode profile")
        self._prefill_first = params.stage_order == "prefill-first"
        self._stages: dict[str, tuple[str, Decider]] = {}
        notes: list[str] = []
        for stage in ("encode", "prefill"):
            profile, name = getattr(profiles, stage), getattr(deciders, stage)
            decider: Decider | None = AlwaysDecider() if stage == "prefill" and self._prefill_first else None
            if name:
                decider = context.plugin(name, Decider, "a decider")
            if decider and profile in context.profiles:
                self._stages[stage] = profile, decider
            elif decider:
                notes.append(f"no profile is named {profile!r}, so decode pods do the {stage} stage")
        used = {self._decode, *(profile for profile, _ in self._stages.values())}
        for profile in context.profiles:
            if profile not in used:
                notes.append(f"the profile {profile!r} never runs: it is no stage that has a decider")
        if notes := notes + self._missing(context):
            context.warn("; ".join(notes))
        if params.prefill_decider_plugin_name and params.decider_plugin_name:
            context.warn("has no effect, because prefillDeciderPluginName is set", "deciderPluginName")
        self._decisions = decision_counter(context, self._counter_name)

    def _missing(self, context: Context) -> list[str]:
        """Notes on other plugins that this handler needs, and the config lacks."""
        return []

    def route(self, request: Request, run: Run) -> Route:
        route, picks = self._pick(request, run)
        add_stages(route, picks.get("prefill", ()), picks.get("encode", ()))
        return route

    def _pick(self, request: Request, run: Run) -> tuple[Route, Picks]:
        """The route to the decode pod, and the other picks by stage."""
        if not request.is_inference:
            return Route(run(self._decode)), {}
        picks: dict[str, Sequence[Endpoint]] = {}
        if self._prefill_first and "prefill" in self._stages:
            # The router may ask again with more endpoints, and the last attempt's peer must not count then.
            request.state.pop(PEER, None)
            picks["prefill"] = _run_optional(run, self._stages["prefill"][0])
            request.state[PEER] = next(iter(picks["prefill"]), None)
        if not (targets := run(self._decode)):
            return Route(()), {}
        for stage, (profile, decider) in self._stages.items():
            if stage not in picks and decider.splits(request, targets[0]):
                request.state[PEER] = targets[0] if stage == "prefill" else None
                picks[stage] = _run_optional(run, profile)
                del request.state[PEER]
        remote = [stage for stage in self._stages if picks.get(stage)]
        kind = "-".join([*remote, "decode"]) if remote else "decode-only"
        model = request.target_model or "unknown"
        self._decisions.inc(plugin_type=self._type, decision_type=kind, model_name=model)
        return Route(targets), picks


class PdParams(Params):
    decode_profile: str = "decode"
    prefill_profile: str = "prefill"
    decider_plugin_name: str = Field(default=PREFIX_DECIDER, min_length=1)
    primary_port: int = Field(default=0, ge=0, le=65535)


@register(PD_HANDLER)
class PdHandler(DisaggHandler):
    """Picks a decode pod, and a prefill pod if its decider agrees. Needs a prefill-header-handler."""

    _type = PD_HANDLER
    _counter_name = "pd_decisions_total"

    def __init__(self, params: PdParams, context: Context) -> None:
        profiles = Profiles(decode=params.decode_profile, prefill=params.prefill_profile)
        deciders = Deciders(prefill=params.decider_plugin_name)
        super().__init__(DisaggParams(profiles=profiles, deciders=deciders), context)
        self._port = params.primary_port

    def _missing(self, context: Context) -> list[str]:
        if context.declared(*_HEADER_HANDLERS):
            return []
        return ["nothing tells the sidecar of the prefill pod; add a prefill-header-handler"]

    def route(self, request: Request, run: Run) -> Route:
        return through_port(self._pick(request, run)[0], self._port)


class HeadersParams(Params):
    prefill_profile: str = ""
    encode_profile: str = ""


@register(_HEADER_HANDLERS[1])
@register(_HEADER_HANDLERS[0])
class HeadersHandler(Observer):
    """Names the picks of the prefill and encode profiles to the sidecar, whichever handler ran them."""

    def __init__(self, params: HeadersParams, context: Context) -> None:
        self._profiles = params.prefill_profile or "prefill", params.encode_profile or "encode"
        if not set(self._profiles) & set(context.profiles):
            context.warn(f"has no effect: no profile is named {' or '.join(map(repr, self._profiles))}")

    def route_chosen(self, request: Request, picks: Picks, route: Route) -> None:
        # A profile that chose the destination is not a stage that the destination should call.
        prefill, encode = (
            () if (p := picks.get(name, ())) is route.targets else p for name in self._profiles
        )
        add_stages(route, prefill, encode)
