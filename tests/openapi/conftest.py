import json

import pytest


class Api:
    """Writes small documents, and defines each as the source `api`."""

    def __init__(self, tenant, upstream, folder):
        self.tenant, self.upstream, self.folder = tenant, upstream, folder

    def write(self, name, content):
        file = self.folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(content if isinstance(content, str) else json.dumps(content))
        return str(file)

    def define(self, paths, document=None, expect=200, **fields):
        document = document or {}
        version = {} if "swagger" in document else {"openapi": "3.0.3"}
        spec = self.write("spec/api.json", version | {"paths": paths} | document)
        return self.source(expect, **{"spec": spec, "base_url": self.upstream.url} | fields)

    def source(self, expect=200, key=None, **fields):
        options = {"key": key} if key else {}
        answer = self.tenant.admin("PUT", "/sources/api", {"type": "openapi", **fields}, expect=expect, **options)
        return self.tenant.admin("GET", "/sources/api/status") if expect == 200 else answer["error"]["message"]

    def schema(self, name):
        tools = self.tenant.request("GET", "/v1/tools").json()["tools"]
        return next(tool["parameters"] for tool in tools if tool["name"] == f"api.{name}")

    def sent(self, name, arguments=None, **options):
        answer = self.tenant.execute(f"api.{name}", arguments, **options)
        assert answer.status == "succeeded", answer
        return self.upstream.seen[-1]

    def refuses(self, name, arguments):
        before = len(self.upstream.seen)
        outcome = self.tenant.execute(f"api.{name}", arguments).outcome
        return outcome == (422, "rejected", "invalid_arguments") and len(self.upstream.seen) == before


@pytest.fixture
def api(tenant, upstream, tmp_path):
    return Api(tenant, upstream, tmp_path)
