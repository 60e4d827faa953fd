import pytest

from tests.mcp.parts import NEW, OLD, Library, Scripted


@pytest.fixture(scope="session")
def library():
    with Library() as server:
        yield server


@pytest.fixture(params=[OLD, NEW])
def revision(request):
    return request.param


@pytest.fixture
def scripted():
    with Scripted() as server:
        yield server


@pytest.fixture
def tenant(tenant):
    """Its sources end with the test, and so do their processes."""
    yield tenant
    for source in tenant.admin("GET", "/sources")["items"]:
        tenant.admin("DELETE", f"/sources/{source['name']}")
