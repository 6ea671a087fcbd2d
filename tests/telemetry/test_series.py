"""The table of metrics, against the page that a wired picker renders, the first release and the docs."""

import re
import subprocess
import time
from contextlib import AsyncExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from epp.app.wiring import Components
from epp.cli.flags import parse
from epp.core.model_rules import Rule
from epp.core.types import Endpoint, Metrics, Request, Usage
from epp.telemetry import series
from epp.testkit import config
from epp.tools.testbed.fetch import tool
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.routing import submit

HERE = Path(__file__).parent
ALWAYS_SPLIT = "always-disagg-pd-decider"
HANDLERS = (
    [{"type": "disagg-profile-handler", "parameters": {"deciders": {"prefill": ALWAYS_SPLIT}}}],
    [
        "prefill-header-handler",
        {"type": "pd-profile-handler", "parameters": {"deciderPluginName": ALWAYS_SPLIT}},
    ],
)
# These have no value without an API server, a store or a publisher of KV events, so the test gives them one.
NEED_A_PEER = {
    "informer_age": lambda: {"Pod": 1},
    "kv_events_endpoints": lambda: {"live": 1},
    "kv_events_messages": lambda: 1,
    "kv_events_dropped": lambda: {"malformed": 1},
    "kv_events_fallbacks": lambda: {"gap": 1},
    "sharing_lag": lambda: 1,
    "sharing_refused": lambda: {"version": 1},
}


async def busy_page(schemes, handler, folder):
    """The page of a picker with every feature on, after one request was served and one failed."""
    limits = {"maxRequests": 10, "maxBytes": 10_000}
    text = config(
        ALWAYS_SPLIT,
        *handler,
        "cost-scorer",
        "inflight-load-producer",
        featureGates=["flowControl"],
        flowControl=limits | {"enableEviction": True, "priorityBands": [{"priority": 0} | limits]},
        schedulingProfiles=[
            {"name": name, "plugins": [{"pluginRef": "cost-scorer"}]} for name in ("decode", "prefill")
        ],
    )
    flags = f"--metric-names={schemes} --record-trace={folder}/trace --shared-state-url=redis://127.0.0.1:1"
    (trial := folder / "trial.yaml").write_text(config("cost-scorer"))
    flags += f" --shadow-config-file={trial} --canary-config-file={trial} --canary-share=0"
    async with AsyncExitStack() as resources:
        picker = Components(parse([*flags.split(), "--config-text", text], {}), (), lambda: True, resources)
        picker.telemetry.supply(NEED_A_PEER)
        store, bookings = picker.store, []
        store.models.set_rewrites([Rule("canary", "m", [("m-2", None)])])
        # The first request finds the pool empty, and so waits in the queue.
        for status in (200, 500):
            request = Request(api="chat", model="m", prompts=[b"x" * 4000], body_bytes=4000, stream=True)
            request.ttft_target_s = 1
            submit(picker.router, request, bookings.append)
            if not store.endpoints:
                endpoint = Endpoint("pod", "127.0.0.1", 1)
                store.set_endpoints([endpoint, Endpoint("old", "127.0.0.1", 2, drain=True)])
                endpoint.models = {"m-2": {}}
                store.set_metrics(endpoint, Metrics(time.monotonic(), waiting=0, running=0, kv_usage=0.1))
            booking = bookings.pop()
            booking.respond(status)
            booking.first_token()
            booking.response_bytes = 100
            booking.release(complete=True, usage=Usage(1000, 10, 0))
        request = headers("request", {":path": "/v1/completions"}), body("request", b"{}", end=True)
        token = body("response", b'data: {"choices":[{"text":"a"}]}\n\n')
        stream = Stream(picker.processor).feed(*request)
        picker.backlog.take_turn()
        stream.feed(headers("response", SSE), token, token).close()
        return picker.telemetry.render().decode()


def shapes(page):
    """Each metric on the page as its name, type, labels and buckets, as in released_metrics.txt."""
    for family in text_string_to_metric_families(page):
        name = family.name + "_total" * (family.type == "counter")
        labels = {label for sample in family.samples for label in sample.labels} - {"le"}
        bounds = sorted({float(sample.labels["le"]) for sample in family.samples if "le" in sample.labels})
        buckets = ",".join(f"{bound:.10g}" for bound in bounds[:-1])
        if not name.startswith(("process_", "python_")):
            yield name, family.type, ",".join(sorted(labels)) or "-", buckets or "-"


@pytest.mark.parametrize("scheme", series.SCHEMES)
async def test_every_row_and_every_released_metric_is_on_the_page(scheme, tmp_path):
    found = set()
    for handler in HANDLERS:
        found |= set(shapes(await busy_page(scheme, handler, tmp_path)))
    assert {name for name, *_ in found} == {family.name for _, family in series.families([scheme])}
    rows = [line.split() for line in (HERE / "released_metrics.txt").read_text().splitlines()[1:]]
    released = {(name, *shape) for name, schemes, *shape in rows if scheme in schemes.split(",")}
    assert len(released) > 40
    assert released - found == set()


async def test_promtool_reads_the_whole_page(tmp_path):
    page = await busy_page(",".join(series.SCHEMES), HANDLERS[0], tmp_path)
    done = subprocess.run([tool("promtool"), "check", "metrics"], input=page, capture_output=True, text=True)  # noqa: ASYNC221
    # It exits with 1 if it cannot parse the page. It exits with 3 for style, and takes llm_d's `d` for days.
    assert done.returncode == 3
    assert [
        line for line in done.stderr.splitlines() if not re.match("llm_d_.* abbreviated units", line)
    ] == []


def documented():
    """Each name in the docs' tables, with the heading of its column and the text that describes it."""
    names = (HERE.parents[1] / "docs/metrics.md").read_text().partition("\n## Names")[2].partition("\n## ")[0]
    for section in names.split("\n### "):
        rows = [line.split("|")[1:-1] for line in section.splitlines() if line.startswith("|")]
        introduction = section.partition("\n|")[0]
        for row in rows[2:]:
            for heading, cell in zip(rows[0], row, strict=True):
                if heading.strip() in (*series.SCHEMES, "Name"):
                    cell = row[0] if cell.strip() == "As gie" else cell
                    for name in re.findall(r"`(\w+)`", cell):
                        yield name, heading.strip(), introduction + "".join(row)


@pytest.mark.parametrize("scheme", series.SCHEMES)
def test_the_docs_list_exactly_the_tables_names_and_mention_their_labels(scheme):
    docs = {name: text for name, heading, text in documented() if heading in (scheme, "Name")}
    families = [family for _, family in series.families([scheme])]
    assert docs.keys() == {family.name for family in families}
    for family in families:
        for label in family.labels:
            assert f"`{label.partition('=')[0]}`" in docs[family.name], family.name
