"""Asks the API server whether the picker's service account may do all that its flags call for."""

import json
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass

from epp.discovery import resources
from epp.discovery.kube import ApiError, Json
from epp.discovery.leader import lease_name
from epp.tools.doctor.cluster import Survey
from epp.tools.doctor.findings import Finding

_AUTHORIZATION = "/apis/authorization.k8s.io/v1"
_ACCOUNT = "system:serviceaccount:"
_FOLLOW = "list", "watch"


@dataclass(frozen=True, slots=True)
class _Need:
    group: str
    resource: str
    verbs: tuple[str, ...]
    purpose: str
    name: str = ""
    cluster_wide: bool = False
    vital: bool = True


def _needs(survey: Survey, pool_name: str) -> Iterator[_Need]:
    settings = survey.settings
    yield _Need("", "pods", _FOLLOW, "find the model servers")
    if kind := survey.pool_kind:
        yield _Need(kind.group, kind.plural, _FOLLOW, "read the pool")
    for kind, used in survey.rule_kinds.items():
        yield _Need(kind.group, kind.plural, _FOLLOW, f"apply any {kind.name}", vital=used)
    if settings.ha_enable_leader_election:
        lease = lease_name(survey.namespace, pool_name)
        yield _Need("coordination.k8s.io", "leases", ("create",), "elect a leader")
        yield _Need("coordination.k8s.io", "leases", ("get", "update"), "elect a leader", lease)
    if settings.ha_leader_label:
        yield _Need("", "pods", ("patch",), "label the leader")
    if settings.metrics_endpoint_auth is not False:
        for group, resource in ("authentication", "tokenreviews"), ("authorization", "subjectaccessreviews"):
            yield _Need(f"{group}.k8s.io", resource, ("create",), "serve /metrics", cluster_wide=True)


async def check_access(survey: Survey, account: str, pod: str, pool_name: str) -> AsyncIterator[Finding]:
    """`account` is `NAME` or `NAMESPACE:NAME`, and `pod` is the picker's. Either may be empty."""
    caller = await _caller(survey)
    if not account and caller.startswith(_ACCOUNT):
        account = caller.removeprefix(_ACCOUNT)
    if not (account := account or await _account_of_picker(survey, pod)):
        message = "Cannot tell which service account the picker runs as."
        yield Finding(
            "skipped", "rbac", message, "Give --service-account NAME, or run this in the picker's pod."
        )
        return
    account = account if ":" in account else f"{survey.namespace}:{account}"
    denied: dict[_Need, list[str]] = defaultdict(list)
    try:
        for need in _needs(survey, pool_name):
            for verb in need.verbs:
                if not await _allowed(survey, None if caller == _ACCOUNT + account else account, need, verb):
                    denied[need].append(verb)
    except ApiError as error:
        if error.status != 403:
            raise
        message = f"These credentials may not ask what {account} is allowed."
        yield Finding("skipped", "rbac", message, "Run this in the picker's pod.")
        return
    if not denied:
        yield Finding("ok", "rbac", f"Service account {account} may do all that the picker needs.")
    for need, verbs in denied.items():
        what = f"{need.resource}.{need.group}".rstrip(".")
        message = (
            f"Service account {account} may not {' or '.join(verbs)} {what}, so it cannot {need.purpose}."
        )
        rule = json.dumps({"apiGroups": [need.group], "resources": [need.resource], "verbs": verbs})
        role = "a ClusterRole that is bound to it" if need.cluster_wide else f"its Role in {survey.namespace}"
        yield Finding(
            "fault" if need.vital else "warning", "rbac", message, f"Add this rule to {role}: {rule}"
        )


async def _caller(survey: Survey) -> str:
    try:
        review = await survey.cluster.request(
            "POST", "/apis/authentication.k8s.io/v1/selfsubjectreviews", {"metadata": {}}
        )
    except ApiError:
        # Kubernetes has it from 1.28.
        return ""
    return str(review["status"]["userInfo"].get("username", ""))


async def _account_of_picker(survey: Survey, pod: str) -> str:
    """That of the running picker's pod, or else of a pod behind the Service that the pool names."""
    root = f"/api/v1/namespaces/{survey.namespace}"
    pods: list[Json] | None = None
    try:
        if pod:
            pods = [await survey.cluster.request("GET", f"{root}/pods/{pod}")]
        elif survey.service:
            service = await survey.cluster.request("GET", f"{root}/services/{survey.service}")
            if labels := service["spec"].get("selector"):
                pods = await survey.read(resources.POD, ",".join(map("=".join, labels.items())))
    except ApiError as error:
        if error.status not in (403, 404):
            raise
    return str(pods[0]["spec"].get("serviceAccountName", "default")) if pods else ""


async def _allowed(survey: Survey, account: str | None, need: _Need, verb: str) -> bool:
    """With no account it asks about ourselves, which needs no permission."""
    namespace = "" if need.cluster_wide else survey.namespace
    asked = {
        "namespace": namespace,
        "group": need.group,
        "resource": need.resource,
        "name": need.name,
        "verb": verb,
    }
    spec: Json = {"resourceAttributes": asked}
    if account:
        groups = [
            "system:authenticated",
            "system:serviceaccounts",
            f"system:serviceaccounts:{account.partition(':')[0]}",
        ]
        spec |= {"user": _ACCOUNT + account, "groups": groups}
    path = f"{_AUTHORIZATION}/{'' if account else 'self'}subjectaccessreviews"
    return bool((await survey.cluster.request("POST", path, {"spec": spec}))["status"]["allowed"])
