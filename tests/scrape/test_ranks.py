"""One page that shows several data-parallel ranks."""

import asyncio
import json

import pytest

from epp.config.resolved import ScrapeSettings
from epp.scrape.engines import EngineMappings
from epp.scrape.page import Page
from epp.scrape.ranks import read_ranks
from tests.scrape.test_scraper import simulate  # noqa: F401


def ranks_of(text):
    mapping = EngineMappings(ScrapeSettings()).detect(page := Page(text.encode()), {})
    return read_ranks(mapping, page, mapping.read(page))


def vllm(*engines):
    return "".join(
        f'vllm:num_requests_running{{engine="{k}"}} {k}\nvllm:generation_tokens_total{{engine="{k}"}} 10\n'
        f'vllm:cache_config_info{{block_size="16",engine="{k}",num_gpu_blocks="600"}} 1\n'
        for k in engines
    )


def test_each_rank_has_its_own_load_and_its_share_of_the_blocks():
    found = [(m.running, m.num_blocks, m.generated_tokens) for m in ranks_of(vllm(10, 8, 9))]
    assert found == [(8, 200, 30), (9, 200, 30), (10, 200, 30)]


@pytest.mark.parametrize("engines", [[3], [0, 2], ["0", "00"], range(300)])
def test_a_page_whose_ranks_cannot_be_numbered_is_one_endpoint(engines):
    assert len(ranks_of(vllm(*engines))) == 1


def test_real_vllm_with_two_ranks(shared):
    lines = (shared / "samples/kv-events/12-hybrid-two-ranks.jsonl").read_text().splitlines()
    page = next(record["lines"] for record in map(json.loads, lines) if record["kind"] == "metrics")
    running = [f'vllm:num_requests_running{{engine="{k}"}} 0' for k in (0, 1)]
    found = [(m.cache_queries, m.cache_hits, m.num_blocks) for m in ranks_of("\n".join(page + running))]
    assert found == [(1598, 640, 1874 // 32), (384, 0, 1874 // 32)]


def test_sglang_counts_its_hits_for_the_whole_port():
    page = "sglang:cached_tokens_total 5\nsglang:prompt_tokens_total 9\n" + "".join(
        f'sglang:num_running_reqs{{dp_rank="{k // 2}",tp_rank="{k}"}} {k // 2 + 1}\n' for k in range(4)
    )
    assert [(m.running, m.cache_hits) for m in ranks_of(page)] == [(1, None), (2, None)]


def test_a_port_is_scraped_once_for_all_its_ranks_which_come_fail_and_go_together(simulate):  # noqa: F811
    async def story(it, store, pods, now):
        for pod in pods:
            pod.endpoint.uid = pod.endpoint.name
        store.set_endpoints(pod.endpoint for pod in pods)
        pods[0].page, pods[1].page = vllm(0, 1, 2).encode(), vllm(2).encode()
        await asyncio.sleep(3)
        assert [(e.rank, e.metrics.running) for e in store.endpoints] == [(0, 0), (1, 1), (2, 2), (None, 2)]
        assert len(pods[0].asked) == pytest.approx(len(pods[1].asked), rel=0.2)
        pods[0].page = None
        await asyncio.sleep(2)
        assert [bool(e.failed_scrapes and it.last_error(e)) for e in store.endpoints] == [True] * 3 + [False]
        pods[0].page = vllm(0).encode()
        await asyncio.sleep(5)
        assert [(e.rank, e.failed_scrapes) for e in store.endpoints] == [(None, 0), (None, 0)]

    simulate(2, story)


def test_the_ports_of_one_pod_are_its_ranks_already(simulate):  # noqa: F811
    async def story(it, store, pods, now):
        for pod in pods:
            pod.page = vllm(0, 1).encode()
        await asyncio.sleep(2)
        assert [(e.rank, e.metrics.running) for e in store.endpoints] == [(None, 1), (None, 1)]

    simulate(2, story)
