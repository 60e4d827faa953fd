"""Schemathesis, on each operation in the server's own OpenAPI document."""

import re
from contextlib import suppress
from unittest import SkipTest

import schemathesis
from hypothesis import given
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode

from tests.harness.server import Server
from tests.robustness.generating import examples
from tests.robustness.test_fuzzing import SCALE

# Each kind of definition has the same handlers, so the short run tries them for tools only.
REPEATED = re.compile(r"/v1/admin/(apply|tenants|admins|apps|users|agents|abilities|sources|models)\b")


def modes_for(operation):
    """Input that breaks the document takes long to find, above all for a whole configuration or a free-form path."""
    if SCALE == 1:
        return [] if REPEATED.match(operation.path) else [GenerationMode.POSITIVE]
    can_be_wrong = (operation.body or not operation.path_parameters) and operation.path != "/v1/admin/apply"
    return list(GenerationMode) if can_be_wrong else [GenerationMode.POSITIVE]


def test_no_operation_fails_inside():
    with Server() as server:
        schema = schemathesis.openapi.from_dict(server.http.get("/openapi.json").json())
        schema.validate()
        # A tenant's admin can name no program or file. The caller's tenant has no tools, so none is called.
        admin, caller = server.tenant().admin_key(), server.tenant()
        agent = caller.agent_key("a.b.c.v1", abilities=["*"])
        failures = {}

        def attempt(operation, key, mode):
            @examples(3)
            @given(operation.as_strategy(generation_mode=mode))
            def run(case):
                case.query = {name: value for name, value in (case.query or {}).items() if name != "tenant"}
                response = case.call(base_url=server.url, headers={"Authorization": f"Bearer {key}"}, timeout=60)
                if response.status_code == 500 or b"Its log has the cause" in response.content:
                    failures[operation.label] = case.as_curl_command()

            run()

        for operation in (result.ok() for result in schema.get_all_operations()):
            path = operation.path
            key = admin if path.startswith("/v1/admin") else agent if path.startswith("/v1/agents") else caller.key
            for mode in modes_for(operation):
                with suppress(Unsatisfiable, SkipTest):  # Some operations have no input that could be wrong.
                    attempt(operation, key, mode)
        assert not failures
