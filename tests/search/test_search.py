import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent_reach.search.entries import Entry
from agent_reach.search.index import Index
from agent_reach.search.ranking import Ranker
from tests.harness.server import Server
from tests.harness.toolsets import found, read_set, recall_at_5, search, stock

ADDRESS = {"properties": {"to": {"type": "array", "items": {"properties": {"postcode": {"type": "string"}}}}}}
TOOLS = [
    {"name": "getStockQuote", "description": "The latest price of a share"},
    {"name": "text_summary", "description": "Shorten a document"},
    {"name": "ship", "description": "Post a parcel", "parameters": ADDRESS},
    {"name": "tq", "description": "查询城市的天气预报"},
    {"name": "sso.login", "description": "Open a session", "examples": ["I am locked out"]},
]


@pytest.fixture(scope="module")
def stocked(embedded_server):
    stock(tenant := embedded_server.tenant(), TOOLS)
    return tenant


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("stocks", "getStockQuote"),
        ("ＰＲＩＣＥＳ", "getStockQuote"),
        ("summarise", "text_summary"),
        ("postcodes", "ship"),
        ("杭州明天天气怎么样", "tq"),
        ("locked", "sso.login"),
        ("log in", "sso.login"),
    ],
)
def test_a_tool_is_found_by_any_part_of_its_definition_however_the_word_is_spelt(stocked, query, name):
    assert found(stocked, query) == [name]


def test_a_search_gives_only_what_matches_best_first_and_within_its_limits(stocked):
    assert found(stocked, "the share price, and post it") == ["getStockQuote", "ship"]
    assert found(stocked, "the share price, and post it", limit=1) == ["getStockQuote"]
    assert found(stocked, "price", limit=0) == found(stocked, "zebra") == found(stocked, "the ?!") == []
    assert stocked.request("GET", "/v1/tools", query="a" * 6001).status_code == 413
    assert "getStockQuote" in stocked.server.cli("tools", "stock", AGENT_REACH_KEY=stocked.key)


def test_what_a_caller_may_not_see_changes_neither_results_nor_scores(tenant):
    key = tenant.app("narrow", can_call=["pub_*"], acts_for=["*"])
    stock(tenant, [{"name": f"pub_{n}", "description": text} for n, text in enumerate(["merger news", "news", "ink"])])
    queries = ["merger news", "acme merger", "acme", "并购 news. ink"]
    before = [search(tenant, query, key) for query in queries]
    stock(tenant, [{"name": f"acme_{n}", "description": "Acme merger 并购 " * n} for n in range(30)])
    stock(tenant, [{"name": "pub_board", "description": "Acme merger", "allow": {"roles": ["board"]}}])
    stock(tenant.server.tenant(), [{"name": "pub_other", "description": "Acme merger"}])
    assert [search(tenant, query, key) for query in queries] == before
    tenant.define("users", "ada", roles=["board"])
    assert found(tenant, "acme", key, session_id=tenant.session("ada", key)["session_id"]) == ["pub_board"]


def test_a_search_follows_each_change(either):
    assert found(either, "zebra") == []
    stock(either, [{"name": "a", "description": "zebra"}, {"name": "b", "description": "zebra"}])
    assert found(either, "zebra") == ["a", "b"]
    stock(either, [{"name": "a", "description": "okapi"}])
    assert (found(either, "zebra"), found(either, "okapi")) == (["b"], ["a"])
    either.admin("DELETE", "/tools/b")
    stock(either, [{"name": "a", "description": "okapi", "disabled": True}])
    assert found(either, "zebra okapi") == []


texts = st.lists(st.sampled_from(["red", "fox", "den", "redfox", "天气", "预报", "the", ". "]), max_size=6).map(
    " ".join
)


@given(st.lists(st.tuples(texts, st.booleans()), max_size=12), texts)
def test_an_index_grown_bit_by_bit_ranks_a_subset_as_an_index_of_that_subset_alone(described, query):
    entries = [(Entry((f"t{n}",), text, (), {}), seen) for n, (text, seen) in enumerate(described)]
    grown, held = Index(), {}
    for entry, _ in reversed(entries):
        held[entry.key] = entry
        grown = grown.holding(held)
    visible = {entry.key: entry for entry, seen in entries if seen}
    hits = Ranker(grown, list(visible)).rank(query, 5)
    assert hits == Ranker(Index().holding(visible), list(visible)).rank(query, 5)
    assert all(math.isfinite(hit.score) for hit in hits)


@pytest.mark.parametrize(("name", "least"), [("metatool", 63), ("bfcl_live", 90), ("acebench_zh", 98)])
def test_recall_on_the_public_sets(name, least):
    tools, queries = read_set(name)
    with Server() as server:
        stock(tenant := server.tenant(), tools)
        assert recall_at_5(tenant, queries) >= least
