import gc
import math
import re
import sys
from collections import deque
from importlib.resources import files

import pytest

from epp.admin.decisions import MEANINGS, summary
from epp.admin.text import brief, explain, show
from epp.core.booking import Booking
from epp.core.decision import Column, Decision, ProfileRun, Scores
from epp.core.errors import Code, Rejected
from epp.core.types import Endpoint, Lease, Request
from epp.plugins.cost.prediction import TERMS
from tests.support.admin import Rig
from tests.support.routing import config_of, route

A, B, C = POOL = [Endpoint(name, "127.0.0.1", port) for port, name in enumerate("abc", 1)]
COST = Scores(
    [0.1, 1, 0.2],
    {"prefill": [0.2, 0.01, 0.2], "toll": [0.3, 0.04, 0.05], "memory": [0, 0, 0]},
    {"cached_tokens": [0, 4000, 0]},
)


def held_by(history):
    """Every object that the entries keep alive, short of the endpoints."""
    found, pending = {}, deque([v for v in vars(history).values() if isinstance(v, (list, deque))])
    while pending:
        item = pending.pop()
        if id(item) not in found and not isinstance(item, (type, Endpoint)):
            found[id(item)] = item
            pending += gc.get_referents(item)
    return list(found.values())


def test_a_decision_has_every_candidate_and_the_forecast_beside_the_outcome():
    rig = Rig()
    first = rig.send("one").lease.endpoint
    booking = route(rig.router, rig.request("two"))
    (scores,), at = [column.scores for column in booking.decision.runs[0].columns], rig.endpoints.index(first)
    rig.answer(booking, cached=992)

    found = rig.latest()
    assert (found["id"], found["state"], found["status"]) == ("two", "completed", 200)
    assert found["endpoint"] == {"name": first.name, "address": first.address}
    assert found["ttft_seconds"] == {
        "predicted": pytest.approx(scores.facts["ttft"][at], abs=1e-5),
        "actual": 0.25,
    }
    assert found["cached_tokens"] == {"predicted": round(scores.facts["cached_tokens"][at]), "actual": 992}
    assert found["cached_tokens"]["predicted"] > 800
    (profile,) = found["profiles"]
    assert profile["basis"] == "cost"
    assert [c["pick"] for c in profile["candidates"]] == [1, None, None]
    for candidate in profile["candidates"]:
        i = "abc".index(candidate["name"])
        assert candidate["address"] == rig.endpoints[i].address
        assert candidate["terms"] == pytest.approx({k: v[i] for k, v in scores.terms.items()}, abs=1e-5)
        assert candidate["cost_seconds"] == pytest.approx(sum(candidate["terms"].values()), abs=1e-4)
    assert all(term["meaning"] for term in profile["terms"])


def test_every_term_of_the_default_policy_has_a_caption():
    sources = [file.read_text() for file in files("epp.plugins.cost").iterdir() if file.name.endswith(".py")]
    assert {*TERMS, *re.findall(r'add_term\(\s*"(\w+)"', "".join(sources))} == MEANINGS.keys()


def test_a_shortlist_is_called_one():
    rig = Rig(map(str, range(100)))
    rig.send()
    (profile,) = rig.latest()["profiles"]
    left_out = [c for c in profile["candidates"] if c["filtered_by"] == "shortlist"]
    assert 80 < len(left_out) == profile["not_shortlisted"]
    short, whole = ("\n".join(explain(rig.latest(), everyone=everyone)) for everyone in (False, True))
    assert f"Not scored: {len(left_out)} more. A large pool scores only a shortlist" in short
    assert (left_out[0]["address"] in short, whole.count(":8000)")) == (False, 1 + 100)


def test_an_open_request_shows_its_first_token():
    rig = Rig()
    booking = route(rig.router, rig.request())
    assert (rig.latest()["state"], rig.latest()["ttft_seconds"]["actual"]) == ("open", None)
    rig.now += 2
    booking.first_token()
    assert (rig.latest()["state"], rig.latest()["ttft_seconds"]["actual"]) == ("open", 2)


def test_each_endpoint_that_was_not_scored_says_what_ruled_it_out():
    rig = Rig("abcdef", config_of("decode-filter", "queue-scorer"))
    a, b, c, d, e, _ = rig.endpoints
    for _ in range(3):
        rig.send(to=[a], status=500)
    b.labels, c.models, d.models = {"llm-d.ai/role": "prefill"}, {"other": {}}, {"m": {}}
    rig.scraped(e, waiting=5)
    rig.send(to=[a, b, c, d, e])
    (profile,) = rig.latest()["profiles"]
    assert [(c["name"], c["filtered_by"], c["scores"]) for c in profile["candidates"]] == [
        ("d", None, {"queue-scorer": 1}),
        ("e", None, {"queue-scorer": 0}),
        ("b", "decode-filter", {}),
        ("c", "model-not-served", {}),
        ("a", "error-rate", {}),
        ("f", "subset-hint", {}),
    ]


def test_a_rejection_is_explained_and_outlasts_a_flood_of_good_requests():
    rig = Rig(text=config_of("decode-filter"), entries=20)
    rig.endpoints[0].labels = {"llm-d.ai/role": "prefill"}
    with pytest.raises(Rejected):
        rig.send("unlucky", to=rig.endpoints[:1])
    found = rig.latest()
    assert (found["state"], found["status"], found["endpoint"]) == ("rejected", 429, None)
    assert found["profiles"][0]["why"] == "no endpoint passed decode-filter."
    assert "Sent to           nowhere" in explain(found)
    for _ in range(50):
        rig.send()
    assert len(rig.history.recent) == 20
    assert [entry.id for entry in rig.history.newest_first()][-1] == "unlucky"


def test_nothing_of_a_prompt_header_or_query_is_kept():
    rig = Rig()
    private = {"headers": {"authorization": "SECRET"}, "path": "/v1/completions?key=SECRET"}
    private |= {
        "prompt": b"SECRET " * 100,
        "cache_salt": "SECRET",
        "objective": "SECRET",
    }
    rig.send(**private)
    rig.send(status=500, **private)
    rig.router.refused(rig.request(**private), Rejected(Code.BAD_REQUEST, "no"))
    held = held_by(rig.history)
    assert "/v1/completions" in held
    assert not [x for x in held if isinstance(x, (Request, Booking, Lease, Decision, Rejected))]
    assert not [x for x in held if isinstance(x, (str, bytes)) and "SECRET" in str(x)]


@pytest.mark.parametrize("endpoints", [3, 500])
def test_memory_is_bounded_whatever_the_pool_and_the_names(endpoints):
    rig = Rig(map(str, range(endpoints)), entries=50, max_bytes=100_000)
    for i in range(80):
        huge = f"{i}" + "x" * 100_000
        rig.send(huge, model=huge, path=huge)
    assert sum(map(sys.getsizeof, held_by(rig.history))) < 100_000 + 50 * 2000 + 150_000
    assert len(rig.latest()["profiles"][0]["candidates"]) == endpoints
    oldest = rig.history.recent[0]
    assert (oldest.runs is None) == (endpoints == 500)
    assert summary(oldest, rig.now)["ttft_seconds"]["predicted"] > 0


def test_endpoint_stats_follow_the_pool_and_credit_the_endpoint_that_served():
    rig = Rig()
    a, b, _ = rig.endpoints
    rig.send(to=[a], served=b.address, cached=250)
    stats = rig.history.endpoint_stats[b]
    assert (stats.requests, stats.cached_tokens / stats.prompt_tokens, stats.ttft) == (1, 0.25, 0.25)
    booking = route(rig.router, rig.request(to=[a]))
    rig.store.set_endpoints([b])
    booking.release(complete=True)
    assert list(rig.history.endpoint_stats) == [b]


def decided(picked, *columns, scored=POOL, dropped=()):
    totals = [sum(column.weight * column.scores[i] for column in columns) for i in range(len(scored))]
    run = ProfileRun("default", list(dropped), scored, list(columns), totals, [picked] if picked else [])
    return Decision(runs=[run])


def lines(*args, **options):
    return [" ".join(line.split()) for line in brief(decided(*args, **options))]


@pytest.mark.parametrize(
    "terms", [{"short": [1]}, {"words": "abc"}, {"wild": [math.inf, math.nan, 1e300]}, ["no mapping"]]
)
def test_a_plugins_invalid_terms_lose_no_decision(terms):
    rig = Rig()
    decision = decided(A, Column("mine", 1, Scores([1, 0, 0], terms, {"ttft": [1, 2, 3]})))
    rig.history.rejected(rig.request(), Rejected(Code.INTERNAL, "no"), decision)
    found = rig.latest()
    assert [c["total"] for c in found["profiles"][0]["candidates"]] == [1, 0, 0]
    assert any(line.startswith("Why a") for line in explain(found))


def test_a_cost_is_shown_by_its_terms():
    assert lines(B, Column("cost", 1, COST)) == [
        "a *b c",
        "expects cached tokens 0 4,000 0",
        "prefill (reading its prompt) 200 ms 10 ms 200 ms",
        "toll 300 ms 40 ms 50 ms",
        "= cost (lowest wins) 500 ms 50 ms 250 ms",
        "Why b: beats c by 200 ms, mainly on prefill.",
    ]


def test_scores_are_shown_with_their_weights():
    assert lines(A, Column("prefix", 3, [1, 0, 0]), Column("queue", 2, [0, 1, 0.5])) == [
        "*a b c",
        "prefix x3 3.000 0.000 0.000",
        "queue x2 0.000 2.000 1.000",
        "= score (highest wins) 3.000 2.000 1.000",
        "Why a: beats b by 1.000, mainly on prefix.",
    ]


def test_a_cost_among_other_scorers_is_only_a_score():
    assert lines(A, Column("cost", 1, COST), Column("mine", 5, [1, 0, 0]))[-2:] == [
        "= score (highest wins) 5.100 1.000 0.200",
        "Why a: beats b by 4.100, mainly on mine.",
    ]


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        ([1, 1, 1], "it is a tie, so any will do."),
        ([1, 0, 1], "ties with 1 other; beats b by 1.000, mainly on queue."),
        ([0.5, 1, 0], "the config's picker does not always take the best."),
    ],
)
def test_ties_and_random_picks_are_called_what_they_are(scores, reason):
    assert lines(A, Column("queue", 1, scores))[-1] == f"Why a: {reason}"


def test_filters_are_named():
    assert lines(C, scored=[C], dropped=[("role", [A, B])]) == [
        "Ruled out by role: a, b.",
        "Why c: no other was left.",
    ]


def test_a_large_pool_is_listed_in_full_only_on_request():
    rig = Rig(f"pod-{i}" for i in range(30))
    rig.send()
    short, whole = ("\n".join(explain(rig.latest(), everyone=everyone)) for everyone in (False, True))
    assert (short.count(":8000)"), whole.count(":8000)")) == (1 + 10, 1 + 30)
    assert "and 20 more; --all" in short


def test_a_terminal_gets_no_control_characters(capsys):
    rig = Rig()
    rig.send("id\x1b[2J", model="a\nb\u202e\ud800\u00e9")
    show(explain(rig.latest()))
    out = capsys.readouterr().out
    assert "id\\x1b[2J" in out
    assert "a\\nb\\u202e\\ud800\u00e9" in out
