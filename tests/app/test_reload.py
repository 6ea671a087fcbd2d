"""A config file that changes under a running picker."""

import asyncio
from random import Random

import pytest

from epp import config
from epp.app.reload import LiveConfig
from epp.cli.flags import parse
from epp.core.errors import SetupError
from epp.core.types import Endpoint, Request
from epp.plugin import Context
from tests.support.routing import config_of, make_router
from tests.support.wait import eventually

CONTEXT = Context(lambda: 0.0, Random(1))


@pytest.mark.parametrize("text", ['a: "\\UFFFFFFFF"', 'a: !!int ""', 'a: !!float ""'])
def test_yaml_that_trips_its_parser_is_explained(text):
    with pytest.raises(SetupError, match="file: not valid YAML"):
        config.build(text, "file", CONTEXT)


async def test_no_fault_in_a_reload_ends_the_picker(tmp_path):
    (path := tmp_path / "c.yaml").write_text(config_of("queue-scorer"))
    live = LiveConfig(parse(["--config-file", str(path)], {}), CONTEXT)
    following = asyncio.create_task(live.follow(lambda old, new: 1 / 0))
    path.write_text(config_of("random-picker"))
    await eventually(lambda: live.error or following.done(), "the refusal")
    assert (following.cancel(), live.generation, "ZeroDivisionError" in live.error) == (True, 1, True)


async def test_a_config_that_is_refused_at_the_last_step_takes_no_state_with_it(tmp_path):
    def apply(old, new):
        if not new.policy.observers:
            raise SetupError("it needs a restart")

    (path := tmp_path / "c.yaml").write_text(config_of("cost-scorer"))
    live = LiveConfig(parse(["--config-file", str(path)], {}), Context(lambda: 0.0, Random(1)))
    books = live.resolved.policy.observers
    following = asyncio.create_task(live.follow(apply))
    path.write_text(config_of("random-picker"))
    await eventually(lambda: live.error, "the refusal")
    path.write_text(config_of("cost-scorer", "random-picker"))
    await eventually(lambda: live.generation == 2, "the reload")
    following.cancel()
    assert live.resolved.policy.observers == books != []


@pytest.mark.parametrize("gone", ["pod", "policy"])
def test_an_open_request_does_not_keep_the_cache_picture_of_what_has_gone(gone):
    router, _ = make_router("127.0.0.1:1")
    done, still_open = (
        router.route(Request(api="chat", prompts=[text * 4096], body_bytes=4096)) for text in (b"x", b"y")
    )
    done.release(complete=True)
    (books,) = router.policy.observers
    (account,) = books.accounts.values()
    assert account.picture.free
    if gone == "pod":
        router.store.set_endpoints([])
    else:
        router.adopt(config.build(config_of("random-picker"), "file", CONTEXT).policy)
    assert (len(account.picture.free), account.picture.free_bytes) == (0, 0)
    still_open.release(complete=True)
    assert (account.seats, account.picture.pinned_bytes) == (0, 0)


def test_an_index_that_sat_out_a_config_holds_no_pod_that_left_meanwhile():
    router, _ = make_router("127.0.0.1:1")
    context = Context(lambda: 0.0, Random(1))

    def adopt(plugin):
        router.adopt(config.build(config_of(plugin), "file", context).policy)
        return router.policy.observers

    (producer,) = adopt("prefix-cache-scorer")
    router.route(Request(api="chat", prompts=[b"x" * 4096], body_bytes=4096)).release(complete=True)
    assert producer.prefix_size().blocks == 16
    adopt("random-picker")
    router.store.set_endpoints([Endpoint("other", "127.0.0.1", 2)])
    (producer,) = adopt("prefix-cache-scorer")
    assert producer.prefix_size().blocks == 0
