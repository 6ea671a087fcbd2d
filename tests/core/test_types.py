import pytest

from epp.core.types import Endpoint, Lease, Outcome, Request, Usage

DONE, LEFT = Outcome.COMPLETED, Outcome.ABORTED


@pytest.mark.parametrize(
    ("targets", "first_token_at", "ended_at", "outcome", "met"),
    [
        ((None, None), 0.5, 1.4, DONE, None),
        ((1, 0.1), 0.5, 1.4, DONE, True),
        ((1, 0.1), 1.1, 1.4, DONE, False),
        ((1, 0.1), 0.5, 1.6, DONE, False),
        ((1, None), 0.5, 99, DONE, True),
        ((None, 0.1), 50, 50.9, DONE, True),
        ((1, 0.1), 0.5, None, None, None),
        # Not streamed, so only the sum of the two shows.
        ((1, 0.1), None, 1.9, DONE, True),
        ((1, 0.1), None, 2.1, DONE, False),
        ((1, None), None, 0.9, DONE, True),
        ((1, None), None, 5, DONE, None),
        ((None, 0.1), None, 5, DONE, None),
        # The client left.
        ((1, 0.1), None, 1.1, LEFT, False),
        ((1, 0.1), None, 0.9, LEFT, None),
        ((1, 0.1), 0.5, 1.4, LEFT, None),
        ((1, 0.1), 0.1, 0.2, Outcome.FAILED, False),
        ((1, 0.1), None, 0.2, Outcome.REFUSED, None),
        ((1, 0.1), None, 9, Outcome.UNSEEN, None),
    ],
)
def test_an_answer_of_eleven_tokens_is_judged(targets, first_token_at, ended_at, outcome, met):
    request = Request(ttft_target_s=targets[0], tpot_target_s=targets[1], stream=outcome is LEFT)
    lease = Lease(request, Endpoint("a", "127.0.0.1", 1), 0, usage=Usage(output_tokens=11))
    lease.first_token_at, lease.ended_at, lease.outcome = first_token_at, ended_at, outcome
    assert lease.met_targets is met


@pytest.mark.parametrize(("events", "text_bytes", "met"), [(11, 44, True), (3, 12, False), (3, 44, True)])
def test_without_usage_the_stream_gives_the_length(events, text_bytes, met):
    lease = Lease(Request(tpot_target_s=0.1), Endpoint("a", "127.0.0.1", 1), 0, "", 200, 0.5)
    lease.ended_at, lease.outcome, lease.output_events, lease.output_bytes = 1.4, DONE, events, text_bytes
    assert lease.met_targets is met
