"""Fails any test during which the simulated runtime saw one of ACL's rules broken."""

import pytest

from tests.ascend import acl


@pytest.fixture(autouse=True)
def _keeps_the_rules():
    yield
    assert not acl.take_violations()
