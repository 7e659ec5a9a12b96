"""The simulator is only as good as the bugs that it catches."""

import re

import pytest

from tests.simulation.bugs import BUGS
from tests.simulation.simulator import simulate

MAX_SEEDS = 150
"""Most are caught within ten. A search survives changes to the code, where one seed would not."""


@pytest.mark.parametrize("name", BUGS)
def test_planted_bug_is_caught(name):
    bug = BUGS[name]

    def is_caught(seed):
        with pytest.MonkeyPatch.context() as patch:
            bug.plant(patch)
            violations = simulate(seed, **bug.focus).violations
        assert [text for text in violations if text.startswith("crash")] == []
        return any(re.search(bug.complaint, text) for text in violations)

    seed = next(filter(is_caught, range(MAX_SEEDS)), None)
    assert seed is not None
    assert simulate(seed, **bug.focus).violations == []
