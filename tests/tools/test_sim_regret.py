"""The search's cases: each seed is one case, every trait does something, and the loads are what they claim."""

import pytest

from epp.tools.sim.regret.cases import PLAIN, draw_traits, make_case, redrawn
from epp.tools.sim.regret.ranges import RANGES, TIMEOUT_S
from epp.tools.sim.regret.scoring import CONTROL, play, regret

ODD = [(trait, value) for trait, values in RANGES.items() for value in values if value != PLAIN[trait]]


def test_the_default_search_meets_every_value_of_every_trait():
    drawn = {pair for seed in range(500) for pair in draw_traits(seed).items()}
    assert drawn == {*ODD, *PLAIN.items()}


def test_a_seed_names_one_result():
    case = make_case(7, requests=100)
    assert play(case) == play(make_case(7, requests=100))
    assert redrawn(case, 1).traits == case.traits and redrawn(case, 1).jobs != case.jobs


def test_fixing_one_trait_moves_no_other():
    assert draw_traits(3, {"engine": "no-cache"}) == draw_traits(3) | {"engine": "no-cache"}
    with pytest.raises(ValueError, match="fault cannot be '418'; choose from none, 429"):
        draw_traits(3, {"fault": "418"})


def test_every_value_makes_a_case_of_its_own_and_every_request_ends():
    base, seen = PLAIN | {"fault": "500", "arrivals": "poisson"}, []
    for trait, value in [("fault", "500"), *(pair for pair in ODD if pair != ("fault", "500"))]:
        case = make_case(1, base | {trait: value}, requests=100)
        made = case.setup, case.rate, case.clients, case.jobs
        assert made not in seen, (trait, value)
        seen.append(made)
        if trait in ("fault", "clients"):
            result = play(case)
            assert sum(result.score.failures.values()) == round(result.score.failed * result.score.requests)
            assert result.plugin_faults == 0


def test_a_failed_request_counts_as_a_timeout():
    score = play(make_case(0, PLAIN | {"fault": "429"}, requests=100), "round-robin").score
    assert (score.failed, score.failures) == (0.25, {"429": 20})
    assert score.latency_s == pytest.approx(0.25 * TIMEOUT_S + 0.75 * score.served_latency_s)


def test_requests_that_no_pod_can_serve_are_not_scored():
    case = make_case(0, PLAIN | {"clients": "poisoned"}, requests=100)
    score = play(case, "round-robin").score
    assert len(case.jobs) > 100 and (score.requests, score.failed) == (80, 0)


def test_the_search_tells_a_bad_rule_from_noise():
    # A pod that refuses at once has the fewest requests.
    ratio, excess_failed = regret(make_case(0, PLAIN | {"fault": "429"}, 200), policy="least-request")
    assert ratio > 2 and excess_failed > 0.5
    ratio, _ = regret(make_case(0, PLAIN, 200), "least-request", CONTROL)
    assert ratio != 1 and ratio == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("engine", RANGES["engine"])
def test_round_robin_copes_with_the_highest_load(engine):
    traits = PLAIN | {"engine": engine, "prompts": "unique-long"}
    quiet, busy = (
        play(make_case(0, traits | {"load": load}, 300), "round-robin").score for load in ("0.05", "0.85")
    )
    assert busy.failed == 0
    assert 1.1 < busy.latency_s / quiet.latency_s < 6
