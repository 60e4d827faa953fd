import os

import pytest

from tests.harness.programs import require
from tests.sandbox.hosts import CodeTool, Host, build_image

USERS = ["root", "ordinary"] if os.geteuid() == 0 else ["ordinary"]


@pytest.fixture(scope="session")
def image_archive(tmp_path_factory):
    return build_image(tmp_path_factory.mktemp("image") / "image.tar")


@pytest.fixture(scope="session", params=USERS)
def host(request):
    require("bwrap", "bubblewrap")
    with Host(ordinary=request.param == "ordinary") as server:
        server.image = None
        yield server


class Place:
    """One isolating back end, on one host."""

    def __init__(self, host, backend, sandbox):
        self.host = host
        self.backend = backend
        self.sandbox = sandbox

    def claims(self, key):
        return key in self.host.report[self.backend]["enforces"]

    def tool(self, sandbox=None, **fields):
        return CodeTool(self.host, self.sandbox | (sandbox or {}), **fields)


@pytest.fixture(params=["bubblewrap", "landlock", "container"])
def place(request, host, image_archive):
    if request.param != "container":
        return Place(host, request.param, {"backend": request.param})
    host.image = host.image or host.import_image(image_archive)
    return Place(host, "container", {"image": host.image})


@pytest.fixture(scope="session")
def server():
    require("bwrap", "bubblewrap")
    with Host() as server:
        yield server
