"""The routers that a local benchmark starts, each in front of simulated servers of its own."""

import difflib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from epp.core.errors import SetupError
from epp.tools.sim.policies import POLICIES, find_policy
from epp.tools.testbed.stack import EPP, Service, Stack

Starter = Callable[[Stack, Service], str]
"""Starts a router for those servers, and returns its URL."""


def picker(text: str | None = None, command: Sequence[str] = EPP) -> Starter:
    """Envoy and a picker, with that config or the built-in one."""

    def start(stack: Stack, servers: Service) -> str:
        flags = [] if text is None else [f"--config-text={text}"]
        return stack.envoy(stack.picker(servers.addresses, *flags, command=command)).url

    return start


def _envoy_alone(balancer: str) -> Starter:
    return lambda stack, servers: stack.envoy(hosts=servers.addresses, balancer=balancer).url


ROUTERS = {
    **{name: picker(policy.build.text) for name, policy in POLICIES.items() if not policy.proxy},
    "least-request": _envoy_alone("least_request"),
    "round-robin": _envoy_alone("round_robin"),
}


def find_router(name: str, routers: Mapping[str, Starter]) -> Starter:
    """One of `routers`, or a picker with the config at that path."""
    if name in routers:
        return routers[name]
    if "/" in name or "." in name or Path(name).is_file():
        return picker(find_policy(name).build.text)
    choices = difflib.get_close_matches(name, routers, 1) or routers
    raise SetupError(f"unknown policy {name!r}; try {', '.join(choices)}, or the path of a config file")
