"""However a request ends, its body is freed at once, and does not wait in a cycle for a collection."""

import logging
from dataclasses import replace

import pytest

from epp.core.guard import Named
from epp.extproc.backlog import Backlog
from epp.extproc.budget import Budget
from epp.extproc.exchange import Processor
from tests.support.ext_proc import SSE, Stream, body, headers
from tests.support.garbage import alive
from tests.support.routing import config_of, make_router

HOLDERS = "Request", "Exchange"
SMALL = b'{"model":"m","prompt":"hello"}'
LARGE = b'{"model":"m","prompt":"%b"}' % (b"x" * (3 << 20))
QUEUE = config_of("cost-scorer") + "featureGates: [flowControl]\n"


class Broken:
    def filter(self, request, endpoints):
        raise RuntimeError("a plugin's bug")


def break_a_filter(processor):
    profiles = processor.router.policy.scheduler.profiles
    profiles["default"] = replace(profiles["default"], filters=[Named("broken", "broken", Broken())])


def empty_the_pool(processor):
    processor.router.store.set_endpoints([])


def cap_the_queue(processor):
    empty_the_pool(processor)
    processor.router.flow.cap_bytes(1)


def setting(**values):
    return lambda processor: [setattr(processor, *pair) for pair in values.items()]


@pytest.fixture(autouse=True)
def nothing_else_holds_or_frees_it(no_collections):
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


@pytest.mark.parametrize(
    ("data", "text", "prepare", "status"),
    [
        pytest.param(SMALL, None, setting(), None, id="served"),
        pytest.param(LARGE, None, setting(), None, id="large, served"),
        pytest.param(LARGE, None, setting(backlog=Backlog(lambda turn: None)), None, id="left while read"),
        pytest.param(SMALL, QUEUE, empty_the_pool, None, id="left while queued"),
        pytest.param(SMALL[:-1], None, setting(), 400, id="malformed"),
        pytest.param(LARGE[:-1], None, setting(), 400, id="large, malformed"),
        pytest.param(b"[" * 20_000, None, setting(), 400, id="too deep"),
        pytest.param(SMALL, None, setting(max_request_bytes=1), 413, id="too large"),
        pytest.param(SMALL, None, setting(budget=Budget(1)), 503, id="buffers full"),
        pytest.param(SMALL, None, empty_the_pool, 503, id="no endpoints"),
        pytest.param(SMALL, QUEUE, cap_the_queue, 503, id="queue full"),
        pytest.param(SMALL, None, break_a_filter, 500, id="plugin fault"),
        pytest.param(SMALL, QUEUE, break_a_filter, 500, id="plugin fault behind the queue"),
    ],
)
def test_a_request_is_freed_with_its_stream(data, text, prepare, status):
    router, recorder = make_router("127.0.0.1:1", text=text)
    prepare(processor := Processor(router))
    before = alive(*HOLDERS)
    stream = Stream(processor).feed(headers("request", {}), body("request", data, end=True))
    assert [reply.status.code for reply in stream.of_kind("immediate_response")] == [status] * bool(status)
    if stream.of_kind("request_headers"):
        stream.feed(headers("response", SSE), body("response", b"data: {}\n\n", end=True))
    assert alive(*HOLDERS) > before
    stream.close()
    vars(stream).clear()
    vars(recorder).clear()
    assert alive(*HOLDERS) == before
