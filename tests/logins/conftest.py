import pytest

from tests.logins.provider import Provider


@pytest.fixture
def provider():
    with Provider() as server:
        yield server
