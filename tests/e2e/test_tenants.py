"""Quotas, usage and logs, through Envoy and OpenAI's SDK, on two replicas that Valkey joins."""

import json
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

from epp.testkit import config
from epp.tools.testbed.valkey import Valkey
from epp.tools.testbed.wait import until
from tests.support.stack import Envoy, ModelServer, Picker

ASK = {"model": "m", "messages": [{"role": "user", "content": "hush"}]}
TENANTS = {"capped": {"tokensPerMinute": 600}, "patient": {"tokensPerMinute": 60_000}}


def quotas(**more):
    return config("cost-scorer", {"type": "tenant-quotas", "parameters": {"tenants": TENANTS | more}})


@pytest.fixture(scope="module")
def rig(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    (folder / "config").write_text(quotas())
    with ExitStack() as stack:
        server, store = stack.enter_context(ModelServer()), stack.enter_context(Valkey())
        flags = [f"--endpoints={server.address}", f"--shared-state-url={store.url}", "--force-include-usage"]
        flags += [f"--config-file={folder}/config", f"--request-log={folder}/log"]
        pickers = [stack.enter_context(Picker(*flags)) for _ in range(2)]
        envoy = stack.enter_context(Envoy(*pickers))
        http = openai.DefaultHttpxClient(trust_env=False)
        sdk = stack.enter_context(openai.OpenAI(base_url=f"{envoy.url}/v1", api_key="-", http_client=http))

        def chat(tenant, retries=0):
            headers = {"x-gateway-inference-fairness-id": tenant}
            return sdk.with_options(default_headers=headers, max_retries=retries).chat.completions

        yield SimpleNamespace(server=server, store=store, pickers=pickers, folder=folder, chat=chat)


def logged(rig, tenant, count):
    def lines():
        found = [json.loads(line) for line in (rig.folder / "log").read_text().splitlines()]
        found = [line for line in found if line["tenant"] == tenant]
        return found if len(found) >= count else None

    return until(lines, f"{count} lines of the request log")


def each(rig, name, **labels):
    return [picker.metrics().value(name, **labels) or 0 for picker in rig.pickers]


def use(rig, tenant, tokens):
    rig.server.reply({"choices": [], "usage": {"prompt_tokens": tokens, "completion_tokens": 0}})
    rig.chat(tenant).create(**ASK)


def test_every_stream_is_counted_and_only_a_client_that_asked_sees_usage(rig):
    plain = list(rig.chat("billed").create(**ASK, stream=True, max_tokens=5))
    assert rig.server.requests[-1].json()["stream_options"] == {"include_usage": True}
    asked = list(
        rig.chat("billed").create(**ASK, stream=True, max_tokens=5, stream_options={"include_usage": True})
    )
    assert [chunk.choices for chunk in plain] == [chunk.choices for chunk in asked[:-1]]
    assert (plain[-1].usage, asked[-1].usage.completion_tokens) == (None, 5)
    with rig.server.hold():
        with rig.chat("billed").create(**ASK, stream=True) as stream:
            next(stream)
        lines = logged(rig, "billed", 3)
    assert sorted(
        (line["outcome"], line["output_tokens"], line["output_tokens_source"]) for line in lines
    ) == [
        ("aborted", 1, "estimated"),
        *[("completed", 5, "reported")] * 2,
    ]
    for source, tokens in ("reported", 10), ("estimated", 1):
        assert (
            sum(each(rig, "epp_tenant_tokens_total", tenant="billed", type="output", source=source)) == tokens
        )
    picker = rig.pickers[0]
    assert picker.client.get(f"{picker.admin_url}/api/decisions").json()["decisions"][0]["tenant"] == "billed"


def test_the_sdk_waits_as_long_as_it_is_told(rig):
    use(rig, "patient", 62_500)
    until(lambda: isinstance(attempt(rig, "patient"), openai.RateLimitError), "a refusal")
    # Left to itself, the SDK would retry within half a second, and be refused again.
    assert rig.chat("patient", retries=1).create(**ASK).choices


def attempt(rig, tenant):
    try:
        return rig.chat(tenant).create(**ASK)
    except openai.RateLimitError as error:
        return error


def until_both_refuse(rig, tenant, limit):
    def both():
        attempt(rig, tenant)
        return all(each(rig, "epp_plugin_quota_refusals_total", tenant=tenant, limit=limit))

    until(both, "both replicas to refuse")


def test_replicas_share_quotas_that_change_live_and_keep_them_without_the_store(rig):
    use(rig, "capped", 5000)
    until_both_refuse(rig, "capped", "tokensPerMinute")
    assert any('"tenant":"capped"' in picker.log() for picker in rig.pickers)

    with rig.server.hold(), rig.chat("late").create(**ASK, stream=True):
        (rig.folder / "config").write_text(quotas(late={"maxConcurrent": 1}, alone={"tokensPerMinute": 60}))
        until(lambda: each(rig, "epp_config_generation") == [2, 2], "the reload")
        until(lambda: each(rig, "epp_endpoint_inflight_requests") == [1, 1], "both to count the stream")
        for _ in rig.pickers:
            assert "1 requests at once" in attempt(rig, "late").message

    rig.store.stop()
    until(lambda: each(rig, "epp_sharing_up") == [0, 0], "both to miss the store")
    for _ in rig.pickers:
        assert "600 tokens a minute" in attempt(rig, "capped").message
        rig.server.reply({"choices": [], "usage": {"prompt_tokens": 999, "completion_tokens": 0}})
    until_both_refuse(rig, "alone", "tokensPerMinute")
    assert each(rig, "epp_tenant_tokens_total", tenant="alone") == [999, 999]
