"""Profile handlers that run one profile."""

from collections.abc import Callable, Mapping, Sequence

from pydantic import Field

from epp.plugin import Code, Context, Endpoint, Params, Rejected, Request, Route, register
from epp.plugins.params import HeaderName, existing_profile

Run = Callable[[str], Sequence[Endpoint]]
Picks = Mapping[str, Sequence[Endpoint]]
"""The picks of each profile that ran and found something, by the profile's name."""


@register("single-profile-handler")
class SingleProfileHandler:
    """Runs the only profile."""

    def __init__(self, context: Context) -> None:
        if len(context.profiles) != 1:
            raise ValueError(f"it runs one profile, and there are {len(context.profiles)}; keep one")
        self._profile = context.profiles[0]

    def route(self, request: Request, run: Run) -> Route:
        return Route(run(self._profile))


def through_port(route: Route, port: int) -> Route:
    """Sends the request to one port of the pod, whose sidecar passes it to the rank that was picked."""
    if route.targets and port:
        route.port = port
        route.headers = {**route.headers, "x-data-parallel-host-port": route.targets[0].address}
    return route


class DataParallelParams(Params):
    primary_port: int = Field(default=8000, ge=1, le=65535)


@register("data-parallel-profile-handler")
class DataParallelHandler(SingleProfileHandler):
    """Runs the only profile, sends the request to the pod's primary port, and names the rank in a header."""

    def __init__(self, params: DataParallelParams, context: Context) -> None:
        super().__init__(context)
        self._port = params.primary_port

    def route(self, request: Request, run: Run) -> Route:
        return through_port(super().route(request, run), self._port)


class HeaderProfileParams(Params):
    header_name: HeaderName = ""
    default_profile: str = ""


@register("header-profile-handler")
class HeaderProfileHandler:
    """Runs the profile that a request header names."""

    def __init__(self, params: HeaderProfileParams, context: Context) -> None:
        self._header = params.header_name or "epp-profile"
        self._profiles = tuple(context.profiles)
        self._default = params.default_profile or "decode"
        if params.default_profile and len(self._profiles) > 1:
            existing_profile(context, self._default, "defaultProfile")
        elif len(self._profiles) != 1 and self._default not in self._profiles:
            context.warn(
                f"no profile is named 'decode', so requests need the {self._header} header", "defaultProfile"
            )

    def route(self, request: Request, run: Run) -> Route:
        if len(self._profiles) == 1:
            return Route(run(self._profiles[0]))
        name = request.headers.get(self._header, "").strip() or self._default
        if name not in self._profiles:
            message = f"the {self._header} header must be one of {', '.join(self._profiles)}"
            raise Rejected(Code.RESOURCE_EXHAUSTED, f"failed to find target endpoint: {message}")
        return Route(run(name))
