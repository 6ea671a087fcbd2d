"""Chooses where endpoints come from, and connects to Kubernetes if anything needs it."""

import logging
import time
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from epp.config.options import Settings
from epp.config.resolved import FileDiscovery
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.discovery.file import EndpointsFile
from epp.discovery.inference_pool import PoolDiscovery, SelectorDiscovery
from epp.discovery.informer import KindStatus
from epp.discovery.kube import Cluster, cluster_configured, connect
from epp.discovery.static import EndpointList

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Discovery:
    """What keeps the endpoints current: its background work, if any, and the state of its watches."""

    run: Callable[[], Coroutine[Any, Any, None]] | None = None
    watches: Callable[[], Sequence[KindStatus]] = tuple
    error: Callable[[], str | None] = lambda: None

    def seconds_since_contact(self) -> dict[str, float]:
        """Seconds since the API server was last heard from, for each kind that is watched."""
        now = time.monotonic()
        watched = [watch for watch in self.watches() if watch.state not in ("missing", "forbidden")]
        return {f"{w.kind}.{w.group}".rstrip("."): now - w.last_contact for w in watched if w.last_contact}


async def open_cluster(settings: Settings, file: FileDiscovery | None) -> Cluster | None:
    """Connects to Kubernetes if discovery, leader election or auth on /metrics needs it."""
    if file and (settings.endpoints or settings.endpoint_selector):
        raise SetupError("the config's file-discovery excludes --endpoints and --endpoint-selector; keep one")
    local = bool(file or settings.endpoints)
    if not (local or settings.pool_name or settings.endpoint_selector):
        raise SetupError(
            "nothing says where the model servers are: give --pool-name, --endpoint-selector, --endpoints "
            "or --endpoints-file, or try `epp demo`"
        )
    if not local:
        return await connect(settings.kubeconfig)
    auth = settings.metrics_endpoint_auth
    if cluster_configured(settings.kubeconfig) or settings.kubeconfig:
        if auth is None:
            log.warning(
                "/metrics answers 401 without a Kubernetes token, because this machine has a kubeconfig or a "
                "service account; to open it, write --metrics-endpoint-auth=false"
            )
        needed = settings.ha_enable_leader_election or auth is not False
        return await connect(settings.kubeconfig) if needed else None
    for name, wanted in (
        ("metrics-endpoint-auth", auth),
        ("ha-enable-leader-election", settings.ha_enable_leader_election),
    ):
        if wanted:
            raise SetupError(
                f"--{name} needs a Kubernetes cluster: give --kubeconfig, or write --{name}=false"
            )
    return None


def choose_discovery(
    settings: Settings, file: FileDiscovery | None, cluster: Cluster | None, store: Datastore
) -> Discovery:
    if file:
        from_file = EndpointsFile(store, file)
        return Discovery(from_file.run, error=from_file.error)
    if settings.endpoints:
        listed = EndpointList(store, settings.endpoints)
        return Discovery(listed.run, error=listed.error)
    assert cluster is not None
    if settings.endpoint_selector:
        pods = SelectorDiscovery(cluster, store, settings.endpoint_selector, settings.endpoint_target_ports)
        return Discovery(pods.run, pods.status)
    pool = PoolDiscovery(cluster, store, settings.pool_group)
    return Discovery(pool.run, pool.status, pool.error)
