import pytest

from tests.adapters.systems import GrpcShop, XmlRpcServer, certificate


@pytest.fixture(scope="session")
def localhost_pem(tmp_path_factory):
    return certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture
def shop():
    with GrpcShop() as server:
        yield server


@pytest.fixture
def documents():
    with XmlRpcServer() as server:
        yield server
