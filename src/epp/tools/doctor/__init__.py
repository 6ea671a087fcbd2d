"""`epp doctor`: checks a deployment, and gives the fix for each finding."""

import asyncio
import time
from dataclasses import dataclass, replace
from random import Random

from epp import config
from epp.admin.client import ask
from epp.config.options import Settings
from epp.config.resolved import Resolved
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.model_rules import Rule
from epp.core.types import Endpoint
from epp.discovery.file import EndpointsFile
from epp.discovery.kube import ApiError, Json, cluster_configured, connect
from epp.discovery.selector import check_selector
from epp.discovery.static import parse_endpoints
from epp.plugin import Context
from epp.scrape.models import API_KEY_VARIABLE
from epp.tools.doctor.access import check_access
from epp.tools.doctor.cluster import Survey
from epp.tools.doctor.findings import Finding, some
from epp.tools.doctor.running import check_gateway, check_picker
from epp.tools.doctor.servers import EndpointStatus, check_servers, check_targets, probe


@dataclass(frozen=True, slots=True)
class Inputs:
    """What the doctor has been told of the deployment."""

    settings: Settings
    picker: Json | None
    """A running picker's /api/pool."""
    service_account: str
    bypass_after_s: float


async def examine(inputs: Inputs) -> list[Finding]:
    settings, picker = inputs.settings, inputs.picker
    resolved = _build_config(settings)
    resolved = replace(resolved, file_discovery=settings.file_discovery(resolved.file_discovery))
    findings: list[Finding] = []
    rules: list[Rule] = []
    endpoints: list[Endpoint] = []
    in_kubernetes = not (settings.endpoints or resolved.file_discovery) and bool(
        settings.pool_name or settings.endpoint_selector
    )
    if in_kubernetes and picker and not cluster_configured(settings.kubeconfig):
        findings.append(
            Finding("skipped", "cluster", "Found no Kubernetes cluster to ask.", "Give --kubeconfig FILE.")
        )
    elif in_kubernetes:
        survey = await _survey(inputs, findings)
        rules, endpoints = survey.rules, survey.endpoints or []
    elif not picker:
        endpoints = await _listed_endpoints(settings, resolved)

    # Prefer what the running picker sees: it must reach the pods, which this machine often cannot.
    if picker:
        statuses = list(map(EndpointStatus.of, picker["endpoints"]))
        served = {model["name"] for model in picker["served_models"]}
        rules = rules or list(map(_rule, [*picker["models"], *picker["rewrites"]]))
    else:
        statuses = await probe(endpoints, resolved, settings.environ.get(API_KEY_VARIABLE, "").strip())
        served = {name for endpoint in endpoints for name in endpoint.models or ()}
    outside = in_kubernetes and not picker and "KUBERNETES_SERVICE_HOST" not in settings.environ
    findings += check_servers(statuses, outside_cluster=outside)
    findings += check_targets(rules, statuses, served)
    if picker:
        findings += [*check_picker(picker), *check_gateway(picker["gateway"], inputs.bypass_after_s)]
    return findings


async def _survey(inputs: Inputs, findings: list[Finding]) -> Survey:
    settings, picker = inputs.settings, inputs.picker
    try:
        if settings.endpoint_selector:
            check_selector(settings.endpoint_selector)
    except ValueError as error:
        raise SetupError(f"--endpoint-selector: {error}") from None
    cluster = await connect(settings.kubeconfig)
    survey = Survey(cluster, settings, findings.append)
    pod, name = (
        (picker["picker"]["pod"] or "", picker["name"]) if picker else ("", settings.pool_name or "default")
    )
    try:
        await survey.run()
        findings += [finding async for finding in check_access(survey, inputs.service_account, pod, name)]
        if picker and picker["synced"] and survey.endpoints is not None:
            findings.append(await _check_membership(survey, picker))
    except ApiError as error:
        fix = "Check the kubeconfig's server and credentials, for instance with `kubectl auth whoami`."
        findings.append(Finding("fault", "cluster", f"Kubernetes could not be read: {error}.", fix))
    finally:
        await cluster.close()
    return survey


async def _check_membership(survey: Survey, picker: Json) -> Finding:
    def differences(pool: Json) -> set[tuple[str, str]]:
        return {(e["name"], e["address"]) for e in pool["endpoints"]} ^ {
            (e.name, e.address) for e in survey.endpoints or ()
        }

    if differing := differences(picker):
        # A pod may have changed between the two readings.
        await survey.find_pods(lambda _: None)
        await asyncio.sleep(1)
        differing &= differences(await asyncio.to_thread(ask, survey.settings.admin_port, "pool"))
    if not differing:
        return Finding("ok", "membership", "The picker's endpoints are those that Kubernetes lists.")
    message = f"The picker and Kubernetes disagree on whether the pool has {some(name for name, _ in sorted(differing))}."
    fix = (
        "If these flags and this cluster are the picker's, read its log for failing watches, and restart it."
    )
    return Finding("fault", "membership", message, fix)


async def _listed_endpoints(settings: Settings, resolved: Resolved) -> list[Endpoint]:
    if not resolved.file_discovery:
        if settings.endpoints:
            return parse_endpoints(settings.endpoints)
        raise SetupError(
            "nothing says what to check: give the picker's flags (--pool-name, --endpoint-selector or --endpoints), "
            "or start it with --admin-port=9004, and run this in its pod or after `kubectl port-forward` to that port"
        )
    store = Datastore()
    reading = asyncio.create_task(EndpointsFile(store, resolved.file_discovery).run())
    await asyncio.sleep(0)
    reading.cancel()
    return list(store.endpoints)


def _build_config(settings: Settings) -> Resolved:
    path, context = settings.config_file, Context(time.monotonic, Random())
    text = config.read_file(path) if path else settings.config_text
    return config.build(
        text, str(path or "--config-text"), context, scrape=settings.scrape, environ=settings.environ
    )


def _rule(found: Json) -> Rule:
    return Rule(found["source"], found["name"], [(t["name"], t["weight"]) for t in found["targets"]])
