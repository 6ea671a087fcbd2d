"""The targets of `make fuzz`, on their seeds and on a few changes to them."""

from random import Random

import pytest

from tests.fuzz import TARGETS, load


@pytest.mark.parametrize("name", TARGETS)
def test_a_target_passes_on_its_seeds_and_near_them(name):
    check, rng = load(name), Random(name)
    for seed in check.seeds:
        check(seed)
    for seed in rng.choices(check.seeds, k=20):
        at = rng.randrange(len(seed))
        check(seed[:at] + rng.choice(check.words) + seed[at + rng.randrange(4) :])
