"""Leader election on a Lease, in the form that client-go reads and writes.

Every replica can serve, so two leaders for a moment cost only some cache hits, while none costs
requests. Hence losing the Lease never ends the process, and no replica takes the leader's label off
its own pod: the successor does, after putting it on its own.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, datetime

from epp.core.errors import SetupError
from epp.discovery.kube import ApiError, Cluster, Json

log = logging.getLogger(__name__)

_CALL_TIMEOUT_S = 5.0
_REFUSED = (401, 403, 404, 422)
_DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"


def lease_name(namespace: str, pool: str) -> str:
    """The same name as the Go picker uses, so that the two elect one leader during an image swap."""
    return f"epp-{namespace}-{pool}.gateway-api-inference-extension.sigs.k8s.io"


@dataclass(frozen=True, slots=True)
class Timing:
    """The election's periods, in seconds."""

    duration: int = 15
    """How long standbys wait for a silent leader. It steps down after two thirds of that."""
    renew: float = 2.0
    poll: float = 0.5
    handover: float = 30.0
    """How long a leaving leader waits for a successor to take its label: enough for a new pod to start."""
    overlap: float = 0.0
    """How long a new leader leaves the label on the old one, for a load balancer that is slow to follow."""


def label_timing(overlap: float = 0.0) -> Timing:
    """The periods for a leader that is labelled."""
    # A needless take-over drops no request when a label moves, so a dead leader can be given up sooner.
    return Timing(duration=6, renew=1.5, overlap=overlap)


class Election:
    """One replica's part in the election. With `label`, the leader's pod carries `<label>=true`."""

    def __init__(
        self,
        cluster: Cluster,
        namespace: str,
        lease_name: str,
        identity: str,
        *,
        label: str | None,
        pod_name: str | None,
        on_change: Callable[[bool], None],
        timing: Timing | None = None,
    ) -> None:
        if label and not pod_name:
            raise SetupError(
                "--ha-leader-label needs the name of the picker's pod; "
                "set the variable POD_NAME from the field metadata.name"
            )
        self.leading = False
        self._cluster = cluster
        self._name = lease_name
        self._identity = identity
        self._label = label
        self._pod_name = pod_name
        self._on_change = on_change
        self._timing = timing or (label_timing() if label else Timing())
        self._leases = f"/apis/coordination.k8s.io/v1/namespaces/{namespace}/leases"
        self._pods = f"/api/v1/namespaces/{namespace}/pods"
        self._lock = asyncio.Lock()
        self._resigned = False
        self._labelled_at: float | None = None
        self._owners: list[Json] = []
        self._may_set_owners = True
        self._step_down: asyncio.TimerHandle | None = None
        self._seen: Json | None = None
        self._changed_at = 0.0
        self._read_at = 0.0
        self._next_log_at = 0.0

    async def run(self) -> None:
        """Campaigns until cancelled. After `resign` it does nothing."""
        try:
            while True:
                async with self._lock:
                    pause = self._timing.duration if self._resigned else await self._step()
                await asyncio.sleep(pause)
        finally:
            if self._step_down:
                self._step_down.cancel()

    async def resign(self) -> None:
        """Frees the Lease for good. A labelled pod then waits for its successor, and serves meanwhile."""
        if self._resigned:
            return
        self._resigned = True
        try:
            async with asyncio.timeout(_CALL_TIMEOUT_S), self._lock:
                await self._release()
        except (ApiError, TimeoutError) as error:
            log.warning("Cannot release the Lease, so it will have to expire: %s", str(error) or "no answer")
        self._set_leading(False)
        if self._labelled_at is not None:
            try:
                async with asyncio.timeout(self._timing.handover + self._timing.overlap):
                    await self._await_successor()
            except TimeoutError:
                log.warning("No replica took over in %.0f s; leaving anyway", self._timing.handover)

    async def _step(self) -> float:
        """Makes one attempt to lead, and returns the seconds until the next."""
        started = time.monotonic()
        try:
            if not (lease := await self._acquire_or_renew()):
                self._set_leading(False)
                return self._timing.poll
            if self._label and not await self._move_label(self._label):
                return self._timing.duration
            self._lead(until=started + self._timing.duration * 2 / 3)
            await self._set_owners(lease)
            return self._timing.renew
        except ApiError as error:
            # A conflict means only that another replica wrote first.
            if error.status != 409:
                self._log_throttled(f"Leader election on the Lease {self._name} is failing: {error}")
            return self._timing.renew if error.status in _REFUSED else self._timing.poll

    async def _acquire_or_renew(self) -> Json | None:
        """Takes or renews the Lease if it may, and returns it as written."""
        lease = await self._read()
        spec = lease.get("spec", {})
        if not self._may_take(spec):
            return None
        if self._label and not await self._pod_can_serve():
            await self._release()
            return None
        now = _timestamp()
        held = {
            "holderIdentity": self._identity,
            "leaseDurationSeconds": self._timing.duration,
            "renewTime": now,
        }
        if spec.get("holderIdentity") != self._identity:
            held |= {"acquireTime": now, "leaseTransitions": spec.get("leaseTransitions", -1) + 1}
        if lease:
            # The resourceVersion in it makes this a compare-and-swap.
            return await self._call("PUT", f"{self._leases}/{self._name}", lease | {"spec": spec | held})
        return await self._call("POST", self._leases, {"metadata": {"name": self._name}, "spec": held})

    async def _pod_can_serve(self) -> bool:
        """False while a sidecar of our pod is not ready. Also notes who owns the pod.

        The Service follows the label whether or not the pod is ready, so a leader whose Envoy is broken would
        keep all the traffic.
        """
        try:
            pod = await self._call("GET", f"{self._pods}/{self._pod_name}", params={"resourceVersion": 0})
        except ApiError as error:
            if error.status not in _REFUSED:
                raise
            # Labelling the pod will fail too, and say why.
            return True
        keys = ("apiVersion", "kind", "name", "uid")
        self._owners = [
            {key: owner[key] for key in keys} for owner in pod["metadata"].get("ownerReferences", ())
        ]
        # A sidecar is an init container that keeps running. One that has run to its end counts as ready.
        statuses = pod.get("status", {}).get("initContainerStatuses", ())
        if unready := [status["name"] for status in statuses if not status["ready"]]:
            self._log_throttled(f"Not leading while the sidecar {', '.join(unready)} is not ready")
        return not unready

    async def _set_owners(self, lease: Json) -> None:
        """Gives the Lease to our pod's ReplicaSet, so that Kubernetes deletes it with the Deployment."""
        if (
            not (self._owners and self._may_set_owners)
            or lease["metadata"].get("ownerReferences") == self._owners
        ):
            return
        # Apart from the renewal, since a cluster may allow that and refuse this.
        metadata = lease["metadata"] | {"ownerReferences": self._owners}
        try:
            await self._call("PUT", f"{self._leases}/{self._name}", lease | {"metadata": metadata})
        except ApiError as error:
            if error.status not in _REFUSED:
                raise
            self._may_set_owners = False
            log.warning("The Lease %s will outlast this Deployment: %s", self._name, error)

    def _may_take(self, spec: Json) -> bool:
        """Whether the Lease is free, ours or expired.

        Its timestamps come from another machine's clock, so expiry goes by how long we have seen it unchanged.
        """
        now = time.monotonic()
        duration = spec.get("leaseDurationSeconds") or self._timing.duration
        # Time in which we could not read it does not count: the leader may have been unable to write it.
        if spec != self._seen or now - self._read_at > duration / 2:
            self._seen, self._changed_at = spec, now
        self._read_at = now
        holder = spec.get("holderIdentity")
        if not holder or holder == self._identity:
            return True
        # Identities are `<pod>_<random>`, and a pod runs one picker: this was ours, before a restart.
        if self._pod_name and holder.rpartition("_")[0] == self._pod_name:
            return True
        return bool(now - self._changed_at >= duration)

    async def _release(self) -> None:
        lease = await self._read()
        spec = lease.get("spec", {})
        if spec.get("holderIdentity") == self._identity:
            free = {"holderIdentity": "", "leaseDurationSeconds": 1, "renewTime": _timestamp()}
            await self._call("PUT", f"{self._leases}/{self._name}", lease | {"spec": spec | free})

    async def _read(self) -> Json:
        """The Lease, or an empty dict if there is none yet."""
        try:
            return await self._call("GET", f"{self._leases}/{self._name}")
        except ApiError as error:
            if error.status == 404:
                return {}
            raise

    def _lead(self, until: float) -> None:
        if self._step_down:
            self._step_down.cancel()
        # A timer, so that a call that hangs cannot put it off.
        self._step_down = asyncio.get_running_loop().call_later(
            until - time.monotonic(), self._set_leading, False
        )
        self._set_leading(not self._resigned)

    def _set_leading(self, leading: bool) -> None:
        if leading != self.leading:
            self.leading = leading
            log.info("Now the leader" if leading else "No longer the leader", extra={"lease": self._name})
            self._on_change(leading)

    async def _claim_label(self, label: str) -> bool:
        """Labels our pod. If that is refused, gives up the Lease so that another can lead, and returns False."""
        try:
            self._labelled_at = time.monotonic()
            await self._patch_pod(self._pod_name, label, leader=True)
        except ApiError as error:
            if error.status not in _REFUSED:
                raise
            self._log_throttled(
                f"Giving up the Lease, because the pod {self._pod_name} cannot be labelled: {error}"
            )
            self._set_leading(False)
            await self._release()
            return False
        return True

    async def _move_label(self, label: str) -> bool:
        """Labels our pod, and only then unlabels the others. Returns False if ours cannot be labelled."""
        found = await self._call("GET", self._pods, params={"labelSelector": label, "resourceVersion": 0})
        pods = {pod["metadata"]["name"]: pod["metadata"].get("annotations", {}) for pod in found["items"]}
        # The list comes from a cache, so a new leader does not trust it about its own pod.
        if (pods.pop(self._pod_name, None) is None or not self.leading) and not await self._claim_label(
            label
        ):
            return False
        if time.monotonic() - (self._labelled_at or 0.0) < self._timing.overlap:
            return True
        for name, annotations in pods.items():
            # Another pool may use the same label. A pod that was labelled by hand names no Lease.
            if annotations.get(label, self._name) == self._name:
                try:
                    await self._patch_pod(name, label, leader=False)
                except ApiError as error:
                    if error.status != 404:
                        self._log_throttled(f"Cannot take the label {label} off the pod {name}: {error}")
        return True

    async def _patch_pod(self, pod: str | None, label: str, *, leader: bool) -> None:
        # The deletion cost has a rollout remove the standbys first, so that it needs only one hand-over.
        annotations = {label: self._name, _DELETION_COST: "1"}
        metadata = {
            "labels": {label: "true" if leader else None},
            "annotations": annotations if leader else dict.fromkeys(annotations),
        }
        await self._call("PATCH", f"{self._pods}/{pod}", {"metadata": metadata})

    async def _await_successor(self) -> None:
        """Returns once our pod has lost the label, or no replica could take it."""
        while True:
            try:
                # A patch that changes nothing reads the pod, and also tests the right that a successor needs.
                pod = await self._call("PATCH", f"{self._pods}/{self._pod_name}", {"metadata": {}})
                if self._label not in pod["metadata"].get("labels", {}):
                    return
            except ApiError as error:
                # The pod or that right is gone, as after an uninstall or a rollback to upstream's chart.
                if error.status in _REFUSED:
                    return
            await asyncio.sleep(self._timing.poll / 2)

    async def _call(
        self, method: str, path: str, body: Json | None = None, params: Json | None = None
    ) -> Json:
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        return await self._cluster.request(
            method, path, body, params=params, content_type=kind, timeout=_CALL_TIMEOUT_S
        )

    def _log_throttled(self, message: str) -> None:
        if time.monotonic() >= self._next_log_at:
            self._next_log_at = time.monotonic() + 30
            log.error("%s", message)


def _timestamp() -> str:
    return datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
