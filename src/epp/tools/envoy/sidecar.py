"""The config of the chart's Envoy sidecar, and the Helm template that gives it for any values."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

from epp.extproc.headers import OWNED
from epp.tools.envoy import parts
from epp.tools.envoy.config import OLDEST_MINOR_VERSION, UNTRUSTED, ProxyConfig
from epp.tools.envoy.parts import Json


@dataclass(frozen=True, slots=True)
class SidecarConfig(ProxyConfig):
    """Adds a listener for the kubelet and Prometheus, since the admin port is on loopback."""

    listener_name: str = "inference"
    pool_name: str = "model_servers"
    readiness_port: int = 19001

    def document(self) -> Json:
        document = ProxyConfig.document(self)
        routes = [
            {"match": {"path": p}, "route": {"cluster": "admin"}} for p in ("/ready", "/stats/prometheus")
        ]
        at = parts.address(self.host, self.readiness_port)
        document["static_resources"]["listeners"].append(parts.listener("readiness", at, routes, []))
        return document

    def manager_settings(self) -> Json:
        return ProxyConfig.manager_settings(self) | {
            "preserve_external_request_id": False,
            # A kept connection would tie its client to this pod after the Service has moved on.
            "common_http_protocol_options": {"max_requests_per_connection": 1},
            "drain_timeout": "1s",
        }

    def clusters(self) -> list[Json]:
        admin = {"name": "admin", "load_assignment": parts.members("admin", [f"127.0.0.1:{self.admin_port}"])}
        return [*ProxyConfig.clusters(self), admin]


# The template is made from a config with these stand-ins, each of which is then replaced by its Helm value.
_BASE = SidecarConfig(70001, [70002], 70003, "listen-address", stripped=OWNED, readiness_port=70004)
_VALUES = {
    "70001": "$envoy.port",
    "70002": "$f.grpcPort",
    "70003": "$envoy.adminPort",
    "70004": "$envoy.readinessPort",
    "listen-address": "quote $envoy.address",
}
# Each condition of the template, and what changes in the config when it holds.
_CONDITIONS: Mapping[str, Mapping[str, Any]] = {
    'eq $envoy.address "::"': {"host": "::"},
    "$envoy.stripControlHeaders": {"stripped": UNTRUSTED},
    "not $envoy.responseBodies": {"mode": "full-duplex-no-response-body"},
    "$f.h2c": {"h2c": True},
    "$f.tls": {"tls": True},
}
_FRAME = r"""{{/* Generated from src/epp/tools/envoy by `make envoy-configs`. */}}
{{- define "epp.envoy" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $sidecar := .Values.inferenceExtension.sidecar }}
{{- $envoy := $sidecar.envoy }}
{{- $minor := regexFind ":[a-z-]*1\\.[0-9]+" (toString $sidecar.image) | splitList "." | last }}
{{- if ge (atoi $minor) %d -}}
%s
{{- else -}}
%s
{{- end }}
{{- end }}
"""


def template() -> str:
    """The text of `_envoy.tpl`. Unless the image's tag names a recent Envoy, it gives a config for an old one."""
    return _FRAME % (OLDEST_MINOR_VERSION, _conditional(_BASE), _conditional(replace(_BASE, old_envoy=True)))


def _conditional(base: SidecarConfig) -> str:
    """The config's text, with an `if` around the lines that each condition changes."""
    lines = base.text().splitlines()
    edits = []
    for condition, changes in _CONDITIONS.items():
        changed = replace(base, **changes).text().splitlines()
        matcher = difflib.SequenceMatcher(None, lines, changed, autojunk=False)
        for kind, start, end, new_start, new_end in matcher.get_opcodes():
            if kind != "equal":
                otherwise = ["{{- else }}", *lines[start:end]] if end > start else []
                block = [f"{{{{- if {condition} }}}}", *changed[new_start:new_end], *otherwise, "{{- end }}"]
                edits.append((start, end, block))
    edits.sort()
    if any(first[1] > second[0] for first, second in pairwise(edits)):
        raise ValueError("two conditions change the same lines")
    for start, end, block in reversed(edits):
        lines[start:end] = block
    return re.sub("|".join(_VALUES), lambda match: f"{{{{ {_VALUES[match[0]]} }}}}", "\n".join(lines))
