"""Small rules of the default policy that whole simulations pass over."""

import pytest

from epp.plugin import Metrics
from epp.plugins.cost.demand import Demand
from epp.plugins.cost.trust import HitCounters


@pytest.mark.parametrize(("queries", "found"), [(1000, (1000, 500, 400)), (5000, None)])
def test_cache_counters_that_other_clients_moved_check_nothing(queries, found):
    counters = HitCounters()
    counters.sent(1000, 500)
    assert counters.read(Metrics(at=2.0, cache_queries=queries, cache_hits=400), 1.0, 1) == found


def test_demand_for_a_copy_falls_with_the_copies_that_exist_and_as_the_cache_turns_over():
    demand = Demand()
    for _ in range(24):
        demand.add(7, 0.0)
    assert [demand.sharers(7, holders) for holders in (1, 2, 6)] == [21, 9, 1]
    demand.add(None, 1.0)
    assert demand.sharers(7, 1) == 1
