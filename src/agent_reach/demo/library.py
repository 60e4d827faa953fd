"""The system behind the demo's tools: a small HTTP API over the documents, which demands its own key."""

import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web


def _documents() -> dict[str, dict[str, str]]:
    documents = {}
    for file in sorted(Path(__file__).with_name("documents").glob("*.md")):
        title, updated, *body = file.read_text(encoding="utf-8").splitlines()
        fields = {"title": title.lstrip("# "), "updated": updated.split()[-1], "text": " ".join(body).strip()}
        documents[file.stem] = {"id": file.stem, **fields}
    return documents


def words(text: str) -> set[str]:
    return {word.rstrip("s") for word in re.findall(r"[a-z0-9]{4,}", text.lower())}


@asynccontextmanager
async def library(key: str) -> AsyncIterator[str]:
    """Serves on a free loopback port, and gives its URL."""
    documents = _documents()

    async def handle(request: web.Request) -> web.Response:
        if request.headers.get("X-API-Key") != key:
            return web.json_response({"error": "wrong key"}, status=401)
        if "id" not in request.match_info:
            wanted = words(request.query.get("query", ""))
            return web.json_response(
                [one for one in documents.values() if wanted & words(f"{one['title']} {one['text']}")]
            )
        if (document := documents.get(request.match_info["id"])) is None:
            return web.json_response({"error": "no such document"}, status=404)
        return web.json_response({"updated": document["updated"], "draft": "draft" in document["title"]})

    app = web.Application()
    app.add_routes([web.get("/documents", handle), web.get("/documents/{id}", handle)])
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()
