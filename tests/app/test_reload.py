"""A config file that changes under a running picker."""

import asyncio
from random import Random

import pytest

from epp import config
from epp.app.reload import ConfigReloader
from epp.cli.flags import parse
from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.errors import SetupError
from epp.core.types import Endpoint, Request
from epp.plugin import Context
from epp.plugins.cost.model import CostModel
from epp.plugins.prefix.producers import PrefixProducer
from epp.tools.testbed.wait import eventually
from tests.support.routing import config_of, route

CONTEXT = Context(lambda: 0.0, Random(1))


def follow(path):
    text, settings = path.read_text(), parse(["--config-file", str(path)], {})
    configured = build_router(Datastore(), lambda: 0.0, Random(1), text, settings=settings)
    return ConfigReloader(configured, text), configured.router


def with_one_pod():
    configured = build_router(Datastore(), lambda: 0.0, Random(1))
    configured.router.store.set_endpoints([Endpoint("only", "127.0.0.1", 1)])
    return configured, configured.router


@pytest.mark.parametrize("text", ['a: "\\UFFFFFFFF"', 'a: !!int ""', 'a: !!float ""'])
def test_yaml_that_trips_its_parser_is_explained(text):
    with pytest.raises(SetupError, match="file: not valid YAML"):
        config.build(text, "file", CONTEXT)


async def test_no_fault_in_a_reload_ends_the_picker(tmp_path):
    (path := tmp_path / "c.yaml").write_text(config_of("queue-scorer"))
    live, _ = follow(path)
    following = asyncio.create_task(live.follow(lambda new: 1 / 0))
    path.write_text(config_of("random-picker"))
    await eventually(lambda: live.error or following.done(), "the refusal")
    assert (following.cancel(), live.generation, "ZeroDivisionError" in live.error) == (True, 1, True)


async def test_a_config_that_is_refused_at_the_last_step_takes_no_state_with_it(tmp_path):
    def apply(new):
        if not new.policy.observers:
            raise SetupError("it needs a restart")

    (path := tmp_path / "c.yaml").write_text(config_of("cost-scorer"))
    live, router = follow(path)
    (before,) = router.policy.with_role(CostModel)
    following = asyncio.create_task(live.follow(apply))
    path.write_text(config_of("random-picker"))
    await eventually(lambda: live.error, "the refusal")
    path.write_text(config_of("cost-scorer", "random-picker"))
    await eventually(lambda: live.generation == 2, "the reload")
    following.cancel()
    assert router.policy.with_role(CostModel) == [before]


@pytest.mark.parametrize("gone", ["pod", "policy"])
def test_an_open_request_does_not_keep_the_cache_model_of_what_has_gone(gone):
    configured, router = with_one_pod()
    done, still_open = (
        route(router, Request(api="chat", prompts=[text * 4096], body_bytes=4096)) for text in (b"x", b"y")
    )
    done.release(complete=True)
    (cost_model,) = (named.plugin for named in router.policy.with_role(CostModel))
    (load,) = cost_model.loads.values()
    assert load.memory.cache.free
    if gone == "pod":
        router.store.set_endpoints([])
    else:
        configured.reload(config_of("random-picker"))
    assert (len(load.memory.cache.free), load.memory.cache.free_bytes) == (0, 0)
    still_open.release(complete=True)
    assert (load.sequences, load.memory.cache.pinned_bytes) == (0, 0)


def test_an_index_that_sat_out_a_config_holds_no_pod_that_left_meanwhile():
    configured, router = with_one_pod()

    def adopt(plugin):
        configured.reload(config_of(plugin))
        return [named.plugin for named in router.policy.with_role(PrefixProducer)]

    (producer,) = adopt("prefix-cache-scorer")
    route(router, Request(api="chat", prompts=[b"x" * 4096], body_bytes=4096)).release(complete=True)
    assert producer.cache_blocks() == 16
    adopt("random-picker")
    router.store.set_endpoints([Endpoint("other", "127.0.0.1", 2)])
    (producer,) = adopt("prefix-cache-scorer")
    assert producer.cache_blocks() == 0
