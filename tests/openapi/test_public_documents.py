"""Real APIs' documents. The workload `openapi` makes the same check with more arguments for each operation."""

import pytest

from tests.harness.programs import shared_data
from tests.openapi.judging import DOCUMENTS, EXPLAINED, judge


@pytest.mark.parametrize("name", DOCUMENTS)
def test_every_operation_imports_and_an_independent_validator_accepts_its_request(tenant, upstream, name):
    report = judge(tenant, upstream, shared_data("openapi", name), rounds=[0.6])
    assert report.imported == report.operations == report.requests
    assert {name: why for name, why in report.refused.items() if name not in EXPLAINED} == {}
    assert max(report.schema_bytes) <= 64_000
