"""llm-d's precise config, with simulated servers that publish KV events, behind Envoy."""

import httpx

from epp.admin.client import ask
from epp.tools.testbed.process import answers, free_port
from epp.tools.testbed.stack import EPP, Stack
from epp.tools.testbed.wait import until
from tests.support.pipeline import config, plugin, profile
from tests.support.replicas import prompt

PRECISE = "precise-prefix-cache-producer"


def test_a_prefix_that_the_engine_evicted_stops_attracting_requests(tmp_path):
    ports, events_port, admin = [free_port(), free_port()], free_port(), free_port()
    events = {"zmqEndpoint": f"tcp://*:{events_port}", "topicFilter": "kv@", "discoverPods": False}
    (path := tmp_path / "config.yaml").write_text(
        config(
            plugin("token-producer", modelName="m", vllm={"url": f"http://127.0.0.1:{ports[0]}"}),
            plugin(PRECISE, tokenProcessorConfig={"blockSize": 16}, kvEventsConfig=events),
            plugin("prefix-cache-scorer", prefixMatchInfoProducerName=PRECISE),
            plugin("header-based-testing-filter", keepAllWithoutHeader=True),
            schedulingProfiles=[profile("header-based-testing-filter", "prefix-cache-scorer")],
        )
    )
    with Stack() as stack, httpx.Client(trust_env=False, timeout=60) as http:
        for port in ports:
            server = [*EPP, "sim-server", f"--port={port}", "--speed=inf", "--kv-tokens=6000"]
            server.append(f"--kv-events=tcp://127.0.0.1:{events_port}")
            stack.run(f"server {port}", server, lambda port=port: answers(port, "/health"))
        addresses = [f"127.0.0.1:{port}" for port in ports]
        picker = stack.picker(addresses, f"--admin-port={admin}", f"--config-file={path}")
        gateway, numbers = stack.envoy(picker).url, iter(range(10_000))

        def send(text, url=gateway, **headers):
            body = {"model": "m", "prompt": text.decode(), "max_tokens": 1}
            return http.post(f"{url}/v1/completions", json=body, headers=headers).raise_for_status()

        def cached_share(text):
            usage = send(text).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"] / usage["prompt_tokens"]

        def feeds():
            return [endpoint["kv_events"] or {} for endpoint in ask(admin, "pool")["endpoints"]]

        def feeds_after_requests():
            for address in addresses:
                send(prompt(f"other-{next(numbers)}", 200), f"http://{address}")
            return feeds()

        def catch_up():
            # A request is tied to its blocks after a pause, by the time that a later message has been read.
            until(lambda: all(feed["age_seconds"] > 0.6 for feed in feeds()), "a pause")
            before = feeds()[0]["messages"]
            until(lambda: feeds_after_requests()[0]["messages"] > before, "a later message")

        until(lambda: all(feed.get("state") == "live" for feed in feeds_after_requests()), "the first events")
        # The first server gets two whole prompts, and the second only their first halves.
        kept, evicted = prompt("kept", 4096), prompt("evicted", 4096)
        for text in (kept, evicted):
            for address, part in zip(addresses, (text, text[:2048]), strict=True):
                send(part, **{"test-epp-endpoint-selection": address})
        assert cached_share(evicted) > 0.9

        # Another client, which the picker does not see, fills the first server's cache around one of them.
        for number in range(6):
            send(prompt(f"large-{number}", 8000), f"http://{addresses[0]}")
            send(kept, f"http://{addresses[0]}")
        catch_up()
        assert 0.4 < cached_share(evicted) < 0.6
        assert cached_share(kept) > 0.9
