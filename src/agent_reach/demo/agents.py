"""The demo's agents. None knows another's name or any tool's key: each asks the gateway for what it needs."""

import asyncio
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from agent_reach.client.agent import Agent
from agent_reach.client.handlers import Context
from agent_reach.demo.library import words


@dataclass
class Question:
    question: str
    count_words: bool = False


@dataclass
class Document:
    id: str
    title: str
    text: str


@dataclass
class Findings:
    question: str
    documents: list[Document]
    count_words: bool


def _sentences(document: Document) -> list[str]:
    return re.split(r"(?<=[.!?])\s+", document.text)


async def answer_question(payload: Question, ctx: Context) -> dict[str, Any]:
    """Answer a question from the document library, with a chart and a risk check."""
    documents = (await ctx.call("docs.search", {"query": payload.question})).output
    findings = {"question": payload.question, "documents": documents, "count_words": payload.count_words}
    report, risks = await asyncio.gather(
        ctx.send(findings, abilities=["text_summary"]), ctx.send(findings, abilities=["risk_check"])
    )
    return {**report.output, "risks": risks.output, "sources": [document["id"] for document in documents]}


async def text_summary(payload: Findings, ctx: Context) -> dict[str, Any]:
    """Summarise documents by the sentence of each that best fits a question, and chart their figures."""
    wanted = words(payload.question)
    summary = [max(_sentences(one), key=lambda sentence: len(wanted & words(sentence))) for one in payload.documents]
    matches = (re.search(r"\b(Q[1-4])\b.*?(\d+\.\d+) million", sentence) for sentence in summary)
    figures = {match[1]: float(match[2]) for match in matches if match}
    chart = (await ctx.send(figures, abilities=["chart_render"])).output if figures else []
    counted = await ctx.call("word_count", {"text": " ".join(summary)}) if payload.count_words else None
    return {"summary": summary, "chart": chart, "words": counted.output if counted else None}


def chart_render(payload: dict[str, float]) -> list[str]:
    """Draw labelled numbers as a bar chart in text."""
    largest = max(payload.values(), default=0) or 1
    return [f"{label} {'█' * round(30 * value / largest)} {value:g}" for label, value in payload.items()]


async def risk_check(payload: Findings, ctx: Context) -> list[str]:
    """Find the risks that documents state, and warn of any document that is only a draft."""
    risks = [sentence for one in payload.documents for sentence in _sentences(one) if "risk" in words(sentence)]
    for document in payload.documents:
        meta = (await ctx.call("doc_meta.query", {"doc_id": document.id})).output
        if meta["draft"]:
            risks.append(f"{document.id} is a draft, last updated on {meta['updated']}.")
    return risks


TEAM: dict[str, tuple[Callable[..., Any], list[str]]] = {
    "research.docs.retrieval.v1": (answer_question, ["docs.search", "text_summary", "risk_check"]),
    "research.nlp.summary.v1": (text_summary, ["chart_render", "word_count"]),
    "research.vis.chart.v1": (chart_render, []),
    "research.risk.audit.v1": (risk_check, ["doc_meta.*"]),
}
"""Each agent's handler, which is named for its ability, and what it may call."""


def agent_named(name: str, url: str, key: str) -> Agent:
    agent, handler = Agent(name, url=url, key=key), TEAM[name][0]
    agent.ability(handler.__name__, idempotent=True)(handler)
    return agent
