import io
import json
import logging
import re
from random import Random

import pytest

from epp.config import build_router
from epp.core.datastore import Datastore
from epp.core.errors import Code, Rejected, SetupError
from epp.core.types import Endpoint, Request, Usage
from epp.telemetry.logs import VERBOSE, Throttle, configure, request_log
from tests.support.routing import route

log = logging.getLogger("epp.test")
FORGED = 'x\n{"level":"error"}\r\x1b[2J\u2028\x85\udcff'


@pytest.fixture
def logs():
    """Configures logging, and gives a function that returns the lines so far."""
    root, ours = logging.getLogger(), logging.getLogger("epp")
    before = root.handlers[:], root.level, ours.level

    def start(as_json=True, verbosity=2, **options):
        configure(as_json, verbosity, stream=(stream := io.StringIO()), **options)
        return lambda: [json.loads(line) if as_json else line for line in stream.getvalue().splitlines()]

    yield start
    root.handlers = before[0]
    root.setLevel(before[1])
    ours.setLevel(before[2])
    logging.captureWarnings(False)


@pytest.mark.parametrize(
    ("verbosity", "level", "shown"),
    [
        (0, None, 3),
        (1, None, 3),
        (2, "", 3),
        (3, None, 4),
        (4, None, 5),
        (5, "info", 3),
        (5, "error", 1),
        (2, "panic", 0),
        (1, "3", 4),
        (1, "DEBUG", 5),
    ],
)
def test_levels(logs, verbosity, level, shown):
    lines = logs(verbosity=verbosity, level=level)
    for number in (logging.ERROR, logging.WARNING, logging.INFO, VERBOSE, logging.DEBUG):
        log.log(number, "ours")
    logging.getLogger("library").info("Authorization: Bearer secret")
    assert [line["level"] for line in lines()] == ["error", "warn", "info", "info", "debug"][:shown]


@pytest.mark.parametrize(
    ("encoding", "expected"),
    [
        (None, "2001-09-09T01:46:40Z"),
        ("iso8601", "2001-09-09T01:46:40.250Z"),
        ("rfc3339nano", "2001-09-09T01:46:40.250000Z"),
        ("epoch", 1_000_000_000.25),
        ("millis", 1_000_000_000_250),
        ("nano", 1_000_000_000_250_000_000),
    ],
)
def test_time_encodings(logs, encoding, expected):
    lines = logs(time_encoding=encoding)
    log.handle(logging.makeLogRecord({"levelno": logging.INFO, "created": 1_000_000_000.25}))
    assert lines()[0]["ts"] == expected


@pytest.mark.parametrize("option", [{"level": "loud"}, {"level": "0"}, {"time_encoding": "sundial"}])
def test_bad_values_name_the_flag(logs, option):
    with pytest.raises(SetupError, match="--zap-"):
        logs(**option)


def log_forgery():
    try:
        raise ValueError(FORGED)
    except ValueError:
        log.exception(
            "saw %s", FORGED, extra={"model": FORGED, "level": "info", "n": float("nan"), "long": "x" * 10**5}
        )


def test_json_lines_cannot_be_forged(logs):
    lines = logs()
    log_forgery()
    (line,) = lines()
    assert (line["level"], line["msg"], line["model"], line["n"]) == ("error", f"saw {FORGED}", FORGED, "nan")
    assert len(line["long"]) < 3000
    assert "ValueError" in line["stacktrace"]


def test_console_lines_cannot_be_forged(logs):
    lines = logs(False)
    log_forgery()
    first, *rest = lines()
    assert re.match(r"\S+Z\tERROR\tepp.test\tsaw x\\n", first)
    assert rest
    assert all(line.startswith("    ") for line in rest)
    assert all(line.replace("\t", "").isprintable() for line in lines())


def test_a_repeated_warning_is_throttled_and_the_loss_is_counted():
    now = 0
    throttle = Throttle(lambda: now)

    def record(**fields):
        return logging.makeLogRecord({"levelno": logging.WARNING, "lineno": 1} | fields)

    assert sum(throttle.filter(record()) for _ in range(50)) == 20
    assert all(
        throttle.filter(r) for r in (record(lineno=2), record(status=503), record(levelno=logging.INFO))
    )
    now = 10
    assert throttle.filter(later := record())
    assert later.suppressed == 30


def send_traffic(refusals=1):
    store = Datastore()
    router = build_router(store, lambda: 1.0, Random(0), observers=[request_log()]).router
    store.set_endpoints([Endpoint("pod-rank-0", "127.0.0.1", 8000)])
    private = {
        "path": "/v1/completions?key=SECRET",
        "headers": {"authorization": "SECRET"},
        "prompts": [b"SECRET"],
    }
    for status in (200, 502):
        booking = route(router, Request(id=f"r{status}", api="completions", model="m", **private))
        booking.respond(status)
        booking.release(complete=True, usage=Usage(7, 3))
    for _ in range(refusals):
        router.refused(Request(id="bad", **private), Rejected(Code.BAD_REQUEST, "not JSON"))


def test_by_default_only_trouble_is_logged_and_not_all_of_a_flood(logs):
    lines = logs()
    send_traffic(refusals=100)
    assert [(line["msg"], line["request_id"], line["status"]) for line in lines()] == [
        ("request failed", "r502", 502),
        *[("request refused", "bad", 400)] * 20,
    ]


@pytest.mark.parametrize("verbosity", [3, 4])
def test_verbose_logs_have_every_request_and_nothing_private(logs, verbosity):
    lines = logs(verbosity=verbosity)
    send_traffic(refusals=100)
    routed, ended, *rest = lines()
    assert (routed["msg"], routed["request_id"], routed["endpoint"]) == (
        "request routed",
        "r200",
        "pod-rank-0",
    )
    assert (ended["outcome"], ended["prompt_tokens"], ended["path"]) == ("completed", 7, "/v1/completions")
    assert len(rest) == 102
    best = [row["endpoint"] for profile in routed.get("profiles", ()) for row in profile["best"]]
    assert best == (["pod-rank-0"] if verbosity == 4 else [])
    assert "SECRET" not in str(lines())
