import pytest

from tests.cluster.nodes import variables
from tests.harness.programs import Redis


@pytest.fixture
def redis():
    with Redis() as server:
        yield server


@pytest.fixture
def shared(postgres, redis):
    """The variables that make a server a node of a new cluster."""
    return variables(postgres.new_database(), redis.url)
