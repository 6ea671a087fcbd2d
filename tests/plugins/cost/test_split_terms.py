"""The terms that only cost-split-handler has. `LONG` bytes are 10,000 tokens, which take 0.1 s to copy."""

import pytest

from epp.testkit import config
from tests.plugins.cost.rig import Pool

LONG = 40_000


def split_pool(size):
    pool = Pool(size)
    pool.configured.reload(config("cost-split-handler"))
    return pool


def prefiller_and_busy_decoder():
    pool = split_pool(2)
    pool.endpoints[0].labels = {"llm-d.ai/role": "prefill"}
    pool.endpoints[1].labels = {"llm-d.ai/role": "decode"}
    pool.burst(40, 40, on=pool.endpoints[1])
    return pool


def send(pool, prompt, **fields):
    """The booking, and the terms of the endpoints that may decode."""
    booking = pool.send(prompt, path="/v1/completions", arrived=pool.now, **fields)
    return booking, booking.decision.runs[0].columns[0].scores.terms


def test_transfer_is_the_copy_the_handover_and_what_a_split_must_save():
    pool = prefiller_and_busy_decoder()
    assert send(pool, pool.text(LONG))[1]["transfer"] == [pytest.approx(0.1 + 0.03 + 0.15)]


def test_transfer_counts_a_busy_link_for_the_request_and_again_for_those_behind_it():
    pool = prefiller_and_busy_decoder()
    first, second = (send(pool, pool.text(LONG))[1]["transfer"][0] for _ in range(2))
    assert second - first == pytest.approx((1 + 1.6) * 0.1)


def test_transfer_counts_a_second_copy_of_a_prefix_that_the_prefiller_holds():
    pool = prefiller_and_busy_decoder()
    prefiller, prompt = pool.endpoints[0], pool.text(LONG)
    prefiller.labels = {}
    pool.send(prompt, on=prefiller).release(complete=True)
    prefiller.labels = {"llm-d.ai/role": "prefill"}
    lost_hit_s = 4 * 10_000 * pool.model.speeds.prefill_s_per_work
    assert send(pool, prompt)[1]["transfer"] == [pytest.approx(0.28 + 0.14 * lost_hit_s, rel=0.01)]


@pytest.mark.parametrize(
    ("typical_prefill_tokens", "tpot_s", "inflight"),
    [(10_000, 0.05, [8, 0, 0, 0]), (10_000, None, [2] * 4), (1000, 0.05, [2] * 4)],
)
def test_packing_gathers_answers_with_a_target_if_prefills_are_long(typical_prefill_tokens, tpot_s, inflight):
    pool = split_pool(4)
    pool.model.lengths.prefill_work.value = typical_prefill_tokens
    for _ in range(8):
        send(pool, pool.text(40), tpot_target_s=tpot_s)
    assert [endpoint.inflight for endpoint in pool.endpoints] == inflight


def test_a_packed_answer_is_late_unless_its_steps_leave_room_to_make_up_for_pauses():
    pool = split_pool(1)
    pool.model.lengths.prefill_work.value = 10_000
    step_s = pool.model.speeds.step_s
    tight, loose = (send(pool, pool.text(40), tpot_target_s=f * step_s)[1]["late"][0] for f in (1.1, 2))
    assert (tight, loose) == (16, pytest.approx(0, abs=0.01))
