"""Envoy for tests and benchmarks."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from epp.extproc.headers import DESTINATION
from epp.tools.envoy.config import MODES, SUBSET_NAMESPACE, ProxyConfig
from epp.tools.envoy.parts import Json, extension
from epp.tools.envoy.program import envoy_command, find_envoy
from epp.tools.testbed.process import Process

__all__ = ["MODES", "EnvoyConfig", "Json", "find_envoy", "start_envoy"]


@dataclass(frozen=True, slots=True)
class EnvoyConfig(ProxyConfig):
    """Behaves as other people's gateways do, so that it hides nothing from the picker and covers up no fault.

    It strips no header, asks for no fallbacks, and forwards metadata.
    """

    fallbacks: bool = False
    stripped: Sequence[str] = ()
    access_log: bool = False
    subset_header: str | None = None
    """A request header that becomes the subset hint: a `google.protobuf.Value` in base64."""

    def routes(self) -> list[Json]:
        (route,) = ProxyConfig.routes(self)
        if not (self.hosts or self.fallbacks):
            route["route"].pop("retry_policy", None)
        return [route]

    def filters(self) -> list[Json]:
        filters = ProxyConfig.filters(self)
        if self.subset_header:
            hint = {"metadata_namespace": SUBSET_NAMESPACE, "key": f"{DESTINATION}-subset"}
            hint |= {"type": "PROTOBUF_VALUE", "encode": "BASE64"}
            rule = {"header": self.subset_header, "on_header_present": hint, "remove": True}
            filters.insert(0, extension("filters.http.header_to_metadata", "Config", request_rules=[rule]))
        return filters

    def buffers_bodies(self) -> bool:
        return True

    def ext_proc(self) -> Json:
        ext_proc = ProxyConfig.ext_proc(self)
        ext_proc["typed_config"] |= self.metadata_options()
        return ext_proc


def start_envoy(
    config: ProxyConfig, directory: Path, *, workers: int = 1, log_level: str = "warn"
) -> Process:
    """Does not wait: Envoy is ready when its admin port answers `/ready`."""
    path = directory / f"envoy-{config.port}.yaml"
    path.write_text(config.text())
    return Process("Envoy", envoy_command(find_envoy(), path, workers, log_level), path.with_suffix(".log"))
