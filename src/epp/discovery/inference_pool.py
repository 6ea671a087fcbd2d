"""Fills the datastore from Kubernetes: the pods of an InferencePool or of a selector, and the model rules."""

import asyncio
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.discovery import resources
from epp.discovery.informer import Informer, Kind, KindStatus, WatchSettings
from epp.discovery.kube import Cluster, Json
from epp.discovery.resources import Attached, Pod, Pool
from epp.discovery.selector import check_selector

log = logging.getLogger(__name__)

T = TypeVar("T")

_DEFAULTS = WatchSettings()
# Filling the datastore takes time in proportion to the pool, so a burst of events shares one pass.
_MIN_PUBLISH_GAP_S = 0.05


class _KubernetesDiscovery:
    """Runs informers, and calls `_publish` after they change. Only bursts of changes are delayed."""

    def __init__(self, cluster: Cluster, store: Datastore, settings: WatchSettings) -> None:
        if not re.fullmatch(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?", store.namespace):
            raise SetupError(f"--pool-namespace: {store.namespace!r} is not the name of a namespace")
        self._cluster = cluster
        self._store = store
        self._settings = settings
        self._dirty = asyncio.Event()
        self._informers: list[Informer[Any]] = []

    def status(self) -> list[KindStatus]:
        return [informer.status() for informer in self._informers]

    async def run(self) -> None:
        """Runs until cancelled. Trouble with the API server leaves the last good state in place."""
        running: dict[Informer[Any], asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                for informer in running.keys() - self._informers:
                    running.pop(informer).cancel()
                for informer in self._informers:
                    if informer not in running:
                        running[informer] = tasks.create_task(informer.run())
                await asyncio.sleep(_MIN_PUBLISH_GAP_S if self._store.synced else 0)
                await self._dirty.wait()
                self._dirty.clear()
                self._publish()

    def _publish(self) -> None:
        raise NotImplementedError

    def _add_informer(self, kind: Kind, parse: Callable[[Json], T | None], **selectors: str) -> Informer[T]:
        namespace = self._store.namespace
        informer = Informer(self._cluster, kind, namespace, parse, self._dirty.set, self._settings, selectors)
        self._informers.append(informer)
        return informer

    def _set_pods(self, pods: Informer[Pod], ports: Sequence[int]) -> None:
        store = self._store
        count = len(store.endpoints) if store.synced else None
        store.set_endpoints(resources.endpoints_of(pods.items.values(), ports, store.namespace))
        store.synced = True
        if count != len(store.endpoints):
            extra = {"pods": len(pods.items), "endpoints": len(store.endpoints)}
            log.info("The pool has %d endpoints", len(store.endpoints), extra=extra)


class SelectorDiscovery(_KubernetesDiscovery):
    """`--endpoint-selector`: pods only, so it needs no CRD."""

    def __init__(
        self,
        cluster: Cluster,
        store: Datastore,
        selector: str,
        ports: Iterable[int],
        settings: WatchSettings = _DEFAULTS,
    ) -> None:
        super().__init__(cluster, store, settings)
        try:
            check_selector(selector)
        except ValueError as error:
            raise SetupError(f"--endpoint-selector: {error}") from None
        self._ports = tuple(dict.fromkeys(ports))
        self._pods = self._add_informer(resources.POD, resources.parse_pod, labelSelector=selector)

    def _publish(self) -> None:
        if self._pods.listed:
            self._set_pods(self._pods, self._ports)


class PoolDiscovery(_KubernetesDiscovery):
    """Follows the InferencePool that the store names. With no group, a v1 pool beats a v1alpha2 one."""

    def __init__(
        self, cluster: Cluster, store: Datastore, pool_group: str | None, settings: WatchSettings = _DEFAULTS
    ) -> None:
        super().__init__(cluster, store, settings)
        kinds = [kind for kind in resources.POOLS if not pool_group or kind.group == pool_group]
        if not kinds:
            raise SetupError(f"--pool-group: {pool_group!r} is not {resources.V1} or {resources.ALPHA}")
        if not re.fullmatch(r"[a-z0-9]([-.a-z0-9]{0,251}[a-z0-9])?", store.name):
            raise SetupError(f"--pool-name: {store.name!r} cannot be the name of an InferencePool")
        named = f"metadata.name={store.name}"
        self._pools = [self._add_informer(kind, resources.parse_pool, fieldSelector=named) for kind in kinds]
        self._models = self._add_informer(resources.MODEL, self._for_this_pool(resources.parse_model))
        self._objectives = [
            self._add_informer(k, self._for_this_pool(resources.parse_objective))
            for k in resources.OBJECTIVES
        ]
        self._rewrites = [
            self._add_informer(k, self._for_this_pool(resources.parse_rewrite)) for k in resources.REWRITES
        ]
        self._group = kinds[0].group
        self._selector = ""
        self._pods: Informer[Pod] | None = None
        self._rules_timer: asyncio.TimerHandle | None = None
        self._rules_overdue = False
        self._notes: set[tuple[Kind, str]] = set()

    def error(self) -> str | None:
        """Why there is no pool, if there is none."""
        return next((note for kind, note in self._notes if kind == self._pools[0].kind), None)

    def status(self) -> list[KindStatus]:
        statuses = []
        for informer in self._informers:
            status = informer.status()
            notes = sorted(note for kind, note in self._notes if kind == informer.kind)
            statuses.append(replace(status, detail="; ".join([status.detail, *notes[:5]])))
        return statuses

    def _for_this_pool(self, parse: Callable[[Json], Attached[T]]) -> Callable[[Json], Attached[T] | None]:
        return lambda raw: item if (item := parse(raw)).pool.name == self._store.name else None

    def _publish(self) -> None:
        notes: set[tuple[Kind, str]] = set()
        pool = self._find_pool(notes)
        self._publish_rules(notes)
        for _, note in sorted(notes - self._notes, key=str):
            log.warning("%s", note)
        self._notes = notes

        if self._pods and (pool is None or pool.selector != self._selector):
            self._informers.remove(self._pods)
            self._pods = None
        if pool is None:
            self._store.set_endpoints(())
            self._store.synced = False
        elif self._pods is None:
            # The old endpoints serve until the new pods and ports replace them, in one step.
            self._selector = pool.selector
            self._pods = self._add_informer(resources.POD, resources.parse_pod, labelSelector=pool.selector)
        elif self._pods.listed and self._rules_known():
            self._set_pods(self._pods, pool.ports)

    def _find_pool(self, notes: set[tuple[Kind, str]]) -> Pool | None:
        for informer in self._pools:
            if not informer.answered:
                return None
            for pool in informer.items.values():
                self._group = informer.kind.group
                return pool
        readable = [informer.kind.group for informer in self._pools if informer.listed]
        fix = (
            f"there is none in {' or '.join(readable)}; create it, or check --pool-name and --pool-namespace"
            if readable
            else "its CRD is not installed, or the Role does not grant list and watch on it"
        )
        name = f"{self._store.namespace}/{self._store.name}"
        notes.add((self._pools[0].kind, f"Waiting for InferencePool {name}: {fix}"))
        return None

    def _rules_known(self) -> bool:
        """Whether the model rules are listed. Without them, servers would get names that they do not serve."""
        optional: list[Informer[Any]] = [self._models, *self._objectives, *self._rewrites]
        if self._rules_overdue or all(informer.answered for informer in optional):
            return True
        if self._rules_timer is None:
            loop = asyncio.get_running_loop()
            self._rules_timer = loop.call_later(self._settings.optional_wait_s, self._stop_waiting)
        return False

    def _stop_waiting(self) -> None:
        self._rules_overdue = True
        self._dirty.set()

    def _publish_rules(self, notes: set[tuple[Kind, str]]) -> None:
        """Stores the model rules, even with no pool: `inference_model_ready` must fall to 0, not vanish."""
        models = self._store.models
        rules = [item.value for item in _oldest_first(self._models)]
        models.set_inference_models(rules)
        for rule in rules:
            if (winner := models.inference_models[rule.model]) is not rule:
                note = f"InferenceModel {rule.source} is unused: {winner.source} claimed {rule.model!r} first"
                notes.add((resources.MODEL, note))
        models.set_objectives({item.name: item.value for item in self._merge(self._objectives, notes)})
        models.set_rewrites(rule for item in self._merge(self._rewrites, notes) for rule in item.value)

    def _merge(
        self, informers: Sequence[Informer[Attached[T]]], notes: set[tuple[Kind, str]]
    ) -> list[Attached[T]]:
        """The objects that refer to this pool's group. Of two with one name, the preferred API's is used."""
        merged: dict[str, Attached[T]] = {}
        for informer in informers:
            for item in _oldest_first(informer):
                if item.pool.group == self._group:
                    merged.setdefault(item.name, item)
                elif any(pools.items for pools in self._pools):
                    note = (
                        f"{informer.kind.name} {item.name} is unused: set its poolRef.group to {self._group}"
                    )
                    notes.add((informer.kind, note))
        return list(merged.values())


def _oldest_first(informer: Informer[Attached[T]]) -> list[Attached[T]]:
    """Sorts by creation time, which is in whole seconds. Names break ties, so that all replicas agree."""
    return sorted(informer.items.values(), key=lambda item: (item.created, item.name))
