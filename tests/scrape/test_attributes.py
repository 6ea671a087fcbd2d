"""Custom metrics, and GPU utilisation from a DCGM exporter."""

import asyncio
from contextlib import asynccontextmanager
from random import Random

import pytest
from aiohttp import web

from epp.core.datastore import Datastore
from epp.discovery.resources import endpoints_of, parse_pod
from epp.scrape.dcgm import DcgmPoller
from epp.scrape.engines import EngineMappings
from epp.scrape.page import Page
from epp.tools.testbed.process import free_port
from tests.support.pipeline import config, plugin, resolve


def test_a_custom_metric_is_its_largest_series_and_unknown_unless_it_is_a_number():
    specs = {"heat": "heat{part=gpu}", "cold": "cold", "nan": "nan", "word": "word", "absent": "absent"}
    custom = [{"attributeKey": key, "metricSpec": spec} for key, spec in specs.items()]
    entry = plugin("core-metrics-extractor", engineConfigs=[{"name": "mine", "customMetrics": custom}])
    page = Page(
        b'heat{part="gpu",n="0"} 60.5\nheat{part="gpu",n="1"} 71\nheat{part="cpu"} 99\n'
        b"cold -4e0\nnan NaN\nword hot\n"
    )
    mapping = EngineMappings(resolve(config(entry)).scrape).detect(page, {})
    metrics = mapping.read(page)
    assert metrics.custom == {"heat": 71, "cold": -4}
    assert mapping.missing(metrics) == ["nan", "word", "absent"]


def gpu(value, pod="", namespace="ns"):
    owner = f',container="main",namespace="{namespace}",pod="{pod}"' if pod else ""
    return f'DCGM_FI_DEV_GPU_UTIL{{gpu="0",modelName="NVIDIA H100 80GB HBM3"{owner}}} {value}\n'


def pod(name, number):
    ready = [{"type": "Ready", "status": "True"}]
    return parse_pod(
        {
            "metadata": {"name": name, "uid": name, "creationTimestamp": ""},
            "spec": {"nodeName": "node"},
            "status": {"conditions": ready, "podIP": f"127.0.1.{number}", "hostIP": "127.0.0.1"},
        }
    )


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@asynccontextmanager
async def polling(state):
    """Pods a, b and c on one node, whose exporter serves `state["page"]`, or fails if that is None."""

    async def metrics(request):
        state["connections"].add(request.transport)
        return web.Response(text=state["page"], status=500 if state["page"] is None else 200)

    runner, port = web.ServerRunner(web.Server(metrics)), free_port()
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", port).start()
    source = plugin("dcgm-data-source", "gpus", port=port, useNodeAddress=True, interval="10ms")
    layer = {"sources": [{"pluginRef": "gpus", "extractors": [{"pluginRef": "dcgm-extractor"}]}]}
    store = Datastore()
    store.set_endpoints(endpoints_of([pod(name, i) for i, name in enumerate("abc", 1)], [8000], "ns"))
    poller = DcgmPoller(store, resolve(config(source, "dcgm-extractor", dataLayer=layer)).dcgm, Random(1))
    task = asyncio.create_task(poller.run())
    try:
        yield poller, store
    finally:
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)
        await runner.cleanup()


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        (gpu(30, "a") + gpu(80, "a") + gpu(10, "b") + gpu(99, "b", "other") + gpu(95), [0.8, 0.1, None]),
        (gpu(20) + gpu(40), [0.4, 0.4, 0.4]),
        (gpu(0, "a") + gpu(2147483634, "b") + gpu("NaN", "c"), [0, None, None]),
    ],
)
async def test_pods_share_their_node_s_exporter_and_a_failure_makes_them_unknown(page, expected):
    state = {"page": page, "connections": set()}
    async with polling(state) as (poller, store):
        await until(lambda: [e.gpu_utilization for e in store.endpoints] == expected)
        assert (len(state["connections"]), bool(poller.extract_errors)) == (1, None in expected)
        assert store.endpoints[0].node == "node"
        state["page"] = None
        await until(lambda: poller.poll_errors)
        assert [e.gpu_utilization for e in store.endpoints] == [None] * 3


async def test_an_exporter_is_polled_until_its_last_pod_has_left():
    state = {"page": gpu(50), "connections": set()}
    async with polling(state) as (_, store):
        await until(lambda: store.endpoints[2].gpu_utilization == 0.5)
        store.set_endpoints(store.endpoints[2:])
        state["page"] = gpu(60)
        await until(lambda: store.endpoints[0].gpu_utilization == 0.6)
        store.set_endpoints(())
        await until(lambda: all(transport.is_closing() for transport in state["connections"]))


def test_no_exporter_is_polled_unless_a_source_has_the_extractor():
    resolved = resolve(config("dcgm-data-source", dataLayer={"sources": [{"pluginRef": "dcgm-data-source"}]}))
    assert resolved.dcgm is None and resolve(None).dcgm is None
    assert "list a dcgm-extractor" in "\n".join(resolved.notes)
