"""`GET /v1/models` while the pool is empty."""

import json

from epp.core.types import Endpoint
from epp.extproc.exchange import Processor
from tests.support.ext_proc import Stream, headers
from tests.support.routing import config_of, make_router

CONFIG = config_of("queue-scorer") + "models: [{name: alias, targets: [{name: base}]}]"


class Pool:
    def __init__(self, key=""):
        router, _ = make_router(text=CONFIG)
        self.store, self.processor = router.store, Processor(router, model_server_key=key)
        self.store.synced = True

    def come_and_go(self, *pods):
        """Each pod is its model, or None if that is unknown, and whether it needs a key."""
        self.store.set_endpoints(
            Endpoint("e", "127.0.0.1", port, models=model and {model: {"id": model}}, needs_key=needs_key)
            for port, (model, needs_key) in enumerate(pods)
        )
        self.store.set_endpoints([])

    def get(self, key=None, path="/v1/models"):
        fields = {":method": "GET", ":path": path} | ({"authorization": f"Bearer {key}"} if key else {})
        stream = Stream(self.processor).feed(headers("request", fields, end=True))
        (reply,) = stream.of_kind("immediate_response")
        assert stream.status is not None
        if reply.status.code != 200:
            return reply.status.code
        return [entry["id"] for entry in json.loads(reply.body)["data"]]


def test_the_list_is_that_of_the_last_pods_that_gave_one():
    pool = Pool()
    assert (pool.get(), pool.get(path="/health")) == (["alias"], 503)
    pool.come_and_go(("old", False))
    pool.come_and_go(("base", False), ("other", False))
    pool.come_and_go((None, False))
    assert pool.get() == ["base", "other", "alias"]


def test_a_list_that_needed_a_key_is_shown_only_for_that_key():
    pool = Pool("key")
    assert [pool.get(key) for key in (None, "key")] == [503, ["alias"]]
    pool.come_and_go(("secret", True))
    assert [pool.get(key) for key in (None, "wrong", "kéy", "key")] == [503, 503, 503, ["secret", "alias"]]
    pool.come_and_go(("secret", True), ("base", False))
    assert [pool.get(key) for key in (None, "key")] == [["base", "alias"], ["secret", "base", "alias"]]


def test_nobody_gets_a_list_if_the_servers_refused_the_picker():
    for key in ("", "stale"):
        pool = Pool(key)
        pool.come_and_go((None, True))
        assert pool.get(key) == 503


def test_a_pool_that_is_not_yet_known_is_not_taken_for_empty():
    pool = Pool()
    pool.store.synced = False
    assert pool.get() == 503
