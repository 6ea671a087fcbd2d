"""The policies that the simulator knows by name, and any config file."""

import difflib
import logging
import math
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random

from epp import config
from epp.config.pacing import Pacing
from epp.config.resolved import Resolved
from epp.core.errors import SetupError
from epp.plugin import Context
from epp.tools.sim import peers
from epp.tools.sim.simulation import Build, Setup

log = logging.getLogger(__name__)

_UPSTREAM_DEFAULT = """
kind: EndpointPickerConfig
plugins: [{type: queue-scorer}, {type: kv-cache-utilization-scorer}, {type: prefix-cache-scorer}]
schedulingProfiles:
  - name: default
    plugins:
      - {pluginRef: queue-scorer, weight: 2}
      - {pluginRef: kv-cache-utilization-scorer, weight: 2}
      - {pluginRef: prefix-cache-scorer, weight: 3}
"""
"""The weights in both upstream charts. The API version decides whose plugins these are."""
EVERY_50_MS = Pacing(0.05, 0.05, math.inf)
"""How the Go pickers scrape every pod, busy or idle."""


@dataclass(frozen=True, slots=True)
class Contender:
    """One of the policies that a comparison runs."""

    name: str
    build: Build
    proxy: bool = False
    """It stands for a proxy, which sees every first token whatever the client asked, and scrapes nothing."""
    pacing: Pacing | None = None
    """None is the pace that the picker takes for this config."""

    def adapt(self, setup: Setup) -> Setup:
        """The pool as this router would see it."""
        if self.proxy:
            return replace(setup, responses="streamed", pacing=None)
        return replace(
            setup, pacing=self.pacing or Pacing(_resolve(self.name, self.build.text).scrape.interval)
        )


def _resolve(name: str, text: str | None) -> Resolved:
    return config.build(text, name, Context(lambda: 0.0, Random(0)))


def from_config(name: str, text: str | None, pacing: Pacing | None = None) -> Contender:
    return Contender(name, Build(text, name), pacing=pacing)


def _from_peer(name: str, kind: type[peers.Peer]) -> Contender:
    return Contender(name, Build(source=name, peer=kind), proxy=True)


POLICIES = {
    contender.name: contender
    for contender in (
        from_config("default", None),
        from_config(
            "gie", "apiVersion: inference.networking.x-k8s.io/v1alpha1" + _UPSTREAM_DEFAULT, EVERY_50_MS
        ),
        from_config("llm-d", "apiVersion: llm-d.ai/v1alpha1" + _UPSTREAM_DEFAULT, EVERY_50_MS),
        _from_peer("round-robin", peers.RoundRobin),
        _from_peer("least-request", peers.LeastRequest),
        _from_peer("dynamo", peers.Dynamo),
        _from_peer("cache-aware", peers.CacheAware),
        _from_peer("lmetric", peers.LMetric),
    )
}


def find_policy(name: str) -> Contender:
    """A name in `POLICIES`, or the path of a config."""
    if name in POLICIES:
        return POLICIES[name]
    if "/" in name or "." in name or Path(name).is_file():
        text = config.read_file(Path(name))
        # Check the file now, so that a mistake is reported before any simulation runs.
        for note in _resolve(name, text).notes:
            log.warning("%s", note)
        return from_config(name, text)
    choices = difflib.get_close_matches(name, POLICIES, 1) or POLICIES
    raise SetupError(f"unknown policy {name!r}; try {', '.join(choices)}, or the path of a config file")
