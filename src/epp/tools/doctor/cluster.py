"""Checks what Kubernetes holds: the CRDs, the pool, its pods, and the rules that refer to it."""

from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from epp.config.options import Settings
from epp.core.model_rules import Rule
from epp.core.types import Endpoint
from epp.discovery import resources
from epp.discovery.informer import Kind
from epp.discovery.kube import ApiError, Cluster, Json
from epp.tools.doctor.findings import Finding, counted, some

_RULE_PARSERS: Mapping[Kind, Callable[[Json], resources.Attached[Any]]] = {
    resources.MODEL: resources.parse_model,
    **dict.fromkeys(resources.OBJECTIVES, resources.parse_objective),
    **dict.fromkeys(resources.REWRITES, resources.parse_rewrite),
}


class Survey:
    """Reads the cluster as the picker would, once. A method raises ApiError if the API server is away."""

    def __init__(self, cluster: Cluster, settings: Settings, report: Callable[[Finding], None]) -> None:
        self.cluster = cluster
        self.settings = settings
        self.namespace = settings.pool_namespace
        self.pool_kind: Kind | None = None
        self.service = ""
        """The one that the pool names as its picker."""
        self.rule_kinds: dict[Kind, bool] = {}
        """The optional kinds that are installed, and whether this pool uses any object of each."""
        self.rules: list[Rule] = []
        self.endpoints: list[Endpoint] | None = None
        self._report = report
        self._pool: resources.Pool | None = None
        self._pool_names: set[str] = set()

    async def run(self) -> None:
        settings = self.settings
        if settings.endpoint_selector:
            self._pool = resources.Pool(settings.endpoint_selector, settings.endpoint_target_ports)
        else:
            await self._find_pool()
        if self._pool:
            await self.find_pods(self._report)
        if self._pool and self.pool_kind:
            await self._read_rules(self.pool_kind)

    async def read(self, kind: Kind, selector: str = "") -> list[Json] | None:
        """Returns None if we are not allowed to read it."""
        path, items = f"{kind.root}/namespaces/{self.namespace}/{kind.plural}", []
        params = {"labelSelector": selector, "limit": 200}
        while True:
            try:
                page = await self.cluster.request("GET", path, params=params, timeout=30)
            except ApiError as error:
                if error.status == 403:
                    return None
                raise
            items += [item for item in page["items"] or () if not item["metadata"].get("deletionTimestamp")]
            if not (token := page["metadata"].get("continue")):
                return items
            params["continue"] = token

    async def _installed(self, kind: Kind) -> bool:
        try:
            offered = await self.cluster.request("GET", kind.root)
        except ApiError as error:
            if error.status == 404:
                return False
            raise
        return kind.plural in [resource["name"] for resource in offered["resources"]]

    def _unreadable(self, check: str, kind: Kind) -> Finding:
        fix = f"Run this as someone who may list {kind} in {self.namespace}."
        return Finding("skipped", check, f"These credentials may not list {kind}.", fix)

    async def _find_pool(self) -> None:
        name, group = self.settings.pool_name, self.settings.pool_group
        installed = [kind for kind in resources.POOLS if await self._installed(kind)]
        if not (wanted := [kind for kind in installed if group in (None, kind.group)]):
            fix = "Install the CRDs of Gateway API Inference Extension, or use --endpoint-selector, which needs none."
            if installed:
                fix = f"Use --pool-group={installed[0].group}, whose CRD is installed, or install this one."
            message = f"The InferencePool CRD of {group or 'either API group'} is not installed."
            self._report(Finding("fault", "crds", message, fix))
            return
        self._report(Finding("ok", "crds", f"InferencePool is installed in {some(k.group for k in wanted)}."))
        self.pool_kind = wanted[0]
        listed = {kind: await self.read(kind) for kind in installed}
        pools = {(kind, raw["metadata"]["name"]): raw for kind, raws in listed.items() for raw in raws or ()}
        self._pool_names = {found for _, found in pools}
        if kind := next((kind for kind in wanted if (kind, name) in pools), None):
            self._take_pool(kind, pools[kind, name])
        elif listed[wanted[0]] is None:
            self._report(self._unreadable("pool", wanted[0]))
        else:
            others = some(f"{found} (in {kind.group})" for kind, found in pools) or "none"
            fix = f"Create it, or correct --pool-name, --pool-namespace or --pool-group. The namespace has: {others}."
            self._report(Finding("fault", "pool", f"There is no InferencePool {self.namespace}/{name}.", fix))

    def _take_pool(self, kind: Kind, raw: Json) -> None:
        self.pool_kind, title = kind, f"InferencePool {self.namespace}/{self.settings.pool_name}"
        try:
            self._pool = pool = resources.parse_pool(raw)
        except ValueError as error:
            self._report(Finding("fault", "pool", f"{title} makes no sense: {error}.", "Correct its spec."))
            return
        self.service = (raw["spec"].get("endpointPickerRef") or raw["spec"].get("extensionRef") or {}).get(
            "name", ""
        )
        ports = ", ".join(map(str, pool.ports))
        self._report(Finding("ok", "pool", f"{title} selects {pool.selector or 'every pod'}, on {ports}."))

    async def find_pods(self, report: Callable[[Finding], None]) -> None:
        assert self._pool is not None
        selector, ports = self._pool.selector, self._pool.ports
        if (matched := await self.read(resources.POD, selector)) is None:
            report(self._unreadable("selector", resources.POD))
            return
        parsed = {raw["metadata"]["name"]: resources.parse_pod(raw) for raw in matched}
        ready = [pod for pod in parsed.values() if pod]
        self.endpoints = resources.endpoints_of([p for p in ready if not p.drain], ports, self.namespace)
        if not matched:
            message = (
                f"No pod in {self.namespace} matches {selector or 'the selector'}, so every request gets 503."
            )
            report(Finding("fault", "selector", message, await self._selector_fix(selector)))
            return
        report(
            Finding(
                "ok",
                "selector",
                f"It matches {counted(len(matched), 'pod')}, with {counted(len(self.endpoints), 'ready endpoint')}.",
            )
        )
        if unready := [name for name, pod in parsed.items() if not pod]:
            message = f"Not ready, and so given no traffic: {some(unready)}."
            fix = f"See why with `kubectl -n {self.namespace} describe pod {unready[0]}`."
            report(Finding("warning" if ready else "fault", "pods", message, fix))
        if draining := [pod.name for pod in ready if pod.drain]:
            message = f"Draining, and so given no traffic: {some(draining)}."
            fix = f"To undo it, run `kubectl -n {self.namespace} annotate pod {draining[0]} epp/drain-`."
            report(Finding("warning" if self.endpoints else "fault", "pods", message, fix))
        if idle := [
            pod.name for pod in ready if pod.active_ports is not None and pod.active_ports.isdisjoint(ports)
        ]:
            message = f"The active-ports annotation lists none of the pool's ports on {some(idle)}."
            fix = f"List some of {', '.join(map(str, ports))} in it, or remove it."
            report(Finding("warning" if self.endpoints else "fault", "pods", message, fix))

    async def _selector_fix(self, selector: str) -> str:
        pods = await self.read(resources.POD) or ()
        labels = Counter(f"{k}={v}" for pod in pods for k, v in pod["metadata"].get("labels", {}).items())
        if not pods:
            return "The namespace has no pod. Deploy the model servers there, or correct --pool-namespace."
        near = sorted(labels, key=lambda label: (label.partition("=")[0] not in selector, -labels[label]))
        found = some(f"{label} ({labels[label]})" for label in near) or "no labels"
        return f"Correct the selector, or label the model servers to match. Pods there have {found}."

    async def _read_rules(self, pool_kind: Kind) -> None:
        used = 0
        for kind, parse in _RULE_PARSERS.items():
            if not await self._installed(kind):
                continue
            if (raws := await self.read(kind)) is None:
                self._report(self._unreadable("pool-ref", kind))
            ours = [item for raw in raws or () if (item := self._ours(kind, parse, raw, pool_kind.group))]
            self.rule_kinds[kind] = bool(ours)
            used += len(ours)
            for item in ours:
                if kind not in resources.OBJECTIVES:
                    self.rules += [item.value] if kind == resources.MODEL else item.value
        if used:
            self._report(
                Finding(
                    "ok", "pool-ref", f"The pool has {counted(used, 'model, objective or rewrite object')}."
                )
            )
        if resources.MODEL not in self.rule_kinds:
            fix = "To use InferenceModels, apply config/crds/inferencemodel.yaml."
            self._report(Finding("skipped", "crds", "The optional InferenceModel CRD is not installed.", fix))

    def _ours(
        self, kind: Kind, parse: Callable[[Json], resources.Attached[Any]], raw: Json, group: str
    ) -> resources.Attached[Any] | None:
        title, pool = f"{kind.name} {raw['metadata']['name']}", self.settings.pool_name
        try:
            item = parse(raw)
        except ValueError as error:
            self._report(Finding("fault", "pool-ref", f"{title} is ignored: {error}.", "Correct its spec."))
            return None
        if item.pool.name != pool:
            exists = item.pool.name in self._pool_names
            message = f"{title} points at {'another pool' if exists else 'a pool that does not exist'}, {item.pool.name}."
            fix = f"If it is meant for this pool, set its spec.poolRef.name to {pool}."
            self._report(Finding("warning" if exists else "fault", "pool-ref", message, fix))
        # An InferenceModel is older than the second group, so its poolRef's group is not compared.
        elif kind != resources.MODEL and item.pool.group != group:
            message = f"{title} points at a pool in {item.pool.group}, so it is ignored."
            self._report(Finding("fault", "pool-ref", message, f"Set its spec.poolRef.group to {group}."))
        else:
            return item
        return None
