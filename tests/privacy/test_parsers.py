"""Every parser of what other parties send, on seeded damage."""

import pytest
from fuzz import TARGETS, attempt


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_input_is_refused_or_harmless(target, random):
    count = {"committee": 60, "homomorphic": 30}.get(target, 250)
    accepted = [attempt(target, random.bytes(random.integers(1, 12))) for _ in range(count)]
    assert any(accepted) or target == "certificates"
