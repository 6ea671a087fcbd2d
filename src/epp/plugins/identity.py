"""Plugins that find out which session a request belongs to."""

from typing import Self

from pydantic import model_validator

from epp.plugin import AGENT_SESSION_HEADERS, Observer, Params, Request, register
from epp.plugins.params import HeaderName

_DEFAULT_FLOW = Request().fairness_id


class FromHeaders:
    """Takes the session id from the first of some headers that has a value."""

    def __init__(self, *names: str) -> None:
        self._names = names

    def session_id(self, request: Request) -> str:
        for name in self._names:
            if value := request.headers.get(name, "").strip():
                return value
        return ""


class SessionIdParams(Params):
    header_name: HeaderName = ""
    cookie_name: str = ""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if self.header_name and self.cookie_name:
            raise ValueError("give headerName or cookieName, not both")
        return self


@register("session-id-producer")
class SessionIdProducer(FromHeaders):
    """Reads a session id from a header or a cookie, for a session-affinity plugin."""

    def __init__(self, params: SessionIdParams) -> None:
        self._cookie = params.cookie_name.strip()
        super().__init__("cookie" if self._cookie else params.header_name or "x-session-id")

    def session_id(self, request: Request) -> str:
        text = super().session_id(request)
        if not self._cookie:
            return text
        # SimpleCookie drops every cookie when one is malformed, and browsers send such cookies.
        for pair in text.split(";"):
            name, _, value = pair.partition("=")
            if name.strip() == self._cookie:
                return value.strip().strip('"')
        return ""


class AgentParams(Params):
    additional_session_headers: tuple[HeaderName, ...] = ()


@register("agent-identity")
class AgentIdentity(FromHeaders, Observer):
    """Takes a coding agent's session header as the fairness id of a request that has none."""

    def __init__(self, params: AgentParams) -> None:
        super().__init__(*params.additional_session_headers, *AGENT_SESSION_HEADERS)

    def arrived(self, request: Request) -> None:
        if request.fairness_id == _DEFAULT_FLOW:
            request.fairness_id = self.session_id(request) or _DEFAULT_FLOW
