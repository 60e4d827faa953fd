"""finding tools: recall on public sets, and the time to rank 5,000 and 50,000

Recall needs AGENT_REACH_TEST_DATA. BENCH_EMBEDDINGS names embedding models to measure too, by hub name or
folder and separated by commas; each adds a few minutes.
"""

import asyncio
import os
import re
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from fastmcp import Client, FastMCP
from fastmcp.server.transforms.search import BM25SearchTransform
from fastmcp.tools import Tool

from agent_reach.search.entries import Entry
from agent_reach.search.index import Index
from agent_reach.search.ranking import Ranker
from benchmarks.rig import ROUNDS, Nginx, table
from tests.harness.server import Server
from tests.harness.toolsets import SETS, found, read_set, recall, recall_at_5, stock, wait_for_vectors


def run():
    sets = {name: read_set(name) for name in SETS}
    recalls(sets)
    pool = [tool for tools, _ in sets.values() for tool in tools]
    queries = [query for _, asked in sets.values() for query, _ in asked[:100]]
    rows = []
    for count in (5_000, 50_000):
        tools = [pool[n % len(pool)] | {"name": f"{pool[n % len(pool)]['name'][:110]}_{n}"} for n in range(count)]
        ours, theirs = our_ranking(tools, queries), asyncio.run(fastmcp_ranking(tools, queries[:: count // 500]))
        rows.append([count, ours, theirs, theirs / ours, *through_the_api(tools, queries)])
    headings = ["Ranking ms", "FastMCP ms", "x faster", "Whole request ms", "Slowest call ms while a tool is added"]
    table(["Tools", *headings], rows)


def recalls(sets):
    sets = sets | {"Chinese questions, English names": names_only(*sets["acebench_zh"])}
    rows = [["FastMCP", *(asyncio.run(fastmcp_recall(*one)) for one in sets.values())]]
    for model in [None, *filter(None, os.environ.get("BENCH_EMBEDDINGS", "").split(","))]:
        with Server(AGENT_REACH_EMBEDDINGS_MODEL=model) as server:
            rows.append([model or "Agent-Reach, default"])
            for tools, queries in sets.values():
                stock(tenant := server.tenant(), tools)
                if model:
                    wait_for_vectors(tenant)
                rows[-1].append(recall_at_5(tenant, queries))
    table(["Recall@5", *sets], rows)


def names_only(tools, queries):
    """The tools that have English names, with nothing else to go by, and the questions that they answer."""
    english = [{"name": tool["name"], "description": ""} for tool in tools if re.match("[A-Za-z]{2}", tool["name"])]
    names = {tool["name"] for tool in english}
    return english, [(query, wanted) for query, wanted in queries if wanted <= names]


def fastmcp_tools(tools):
    return [Tool(**{"parameters": {"type": "object"}, **tool}) for tool in tools]


async def fastmcp_recall(tools, queries):
    transform, tools = BM25SearchTransform(max_results=5), fastmcp_tools(tools)
    results = [[tool.name for tool in await transform._search(tools, query)] for query, _ in queries]
    # Its ranking is called directly, for speed. Its public search tool must agree.
    async with Client(FastMCP(tools=tools, transforms=[BM25SearchTransform(max_results=5)])) as client:
        answer = await client.call_tool("search_tools", {"query": queries[0][0]})
    assert {tool["name"] for tool in answer.data or ()} == set(results[0])
    return recall(results, queries)


async def fastmcp_ranking(tools, queries):
    transform, tools = BM25SearchTransform(max_results=5), fastmcp_tools(tools)
    await transform._search(tools, "build the index")
    began = time.process_time()
    for query in queries:
        await transform._search(tools, query)
    return (time.process_time() - began) * 1000 / len(queries)


def our_ranking(tools, queries):
    entries = [Entry((tool["name"],), tool["description"], (), tool["parameters"]) for tool in tools]
    keyed = {entry.key: entry for entry in entries}
    ranker = Ranker(Index().holding(keyed), list(keyed))
    began = time.process_time()
    for query in queries * ROUNDS:
        ranker.rank(query, 5)
    return (time.process_time() - began) * 1000 / len(queries) / ROUNDS


def through_the_api(tools, queries):
    def timed(work, *arguments):
        began = time.perf_counter()
        work(*arguments)
        return (time.perf_counter() - began) * 1000

    def add_and_find():
        tenant.tool("quokka_census", upstream.url)
        assert found(tenant, "quokka") == ["quokka_census"]

    def call():
        assert tenant.execute("weather").status == "succeeded"

    with Server() as server, Nginx() as upstream, ThreadPoolExecutor() as threads:
        stock(tenant := server.tenant(), tools)
        tenant.tool("weather", upstream.url)
        call()
        assert found(tenant, "weather")
        request = statistics.median(timed(found, tenant, query) for query in queries)
        adding, calls = threads.submit(add_and_find), []
        while not (calls and adding.done()):
            calls.append(timed(call))
        adding.result()
    return request, max(calls)
