"""The geometry of the charts. Templates draw it as SVG, which needs no script and no inline style."""

import math
from collections.abc import Mapping
from typing import Any

from agent_reach.catalog.snapshot import Space
from agent_reach.catalog.targets import AbilityTarget
from agent_reach.records.sums import Figures

_ROW, _WIDTH = 34, 1100
Vertex = tuple[Any, ...]  # A kind, a tenant and a name.


def ceiling(value: float) -> float:
    """A round number at or above the value, whose half is round too."""
    power = 10 ** math.floor(math.log10(max(value, 2)))
    return float(next(step * power for step in (2, 4, 6, 8, 10) if step * power >= value))


def timeline(series: Mapping[int, Figures]) -> dict[str, Any]:
    moments = list(series)
    return {
        "series": series,
        "total": sum(series.values(), Figures()),
        "hourly": moments[1] - moments[0] < 86400,
        "most_calls": ceiling(max(one.calls for one in series.values())),
        "most_ms": ceiling(max(one.mean_latency_ms or 0 for one in series.values())),
    }


def call_map(routes: Mapping[tuple[Any, ...], Figures], spaces: Mapping[str, Space]) -> dict[str, Any]:
    """A tree from each app. A name is repeated in each column that needs it, so that no line runs behind another."""
    edges = _edges(routes, spaces)
    columns: dict[Vertex, int] = {}
    children: dict[Vertex, list[Vertex]] = {}
    links, roots = [], []
    for root, _ in sorted(edges, key=lambda edge: edge[0][0] != "app"):
        if root in columns:
            continue
        roots.append(root)
        columns[root], queue = 0, [root]
        for near in queue:
            for (caller, far), figures in edges.items():
                if caller == near:
                    fits = columns.get(far, columns[near] + 1) == columns[near] + 1
                    shown = far if fits else (*far, columns[near])
                    links.append((near, shown, figures))
                    if shown not in columns:
                        columns[shown] = columns[near] + 1
                        children.setdefault(near, []).append(shown)
                        queue.append(shown)

    last = max(columns.values(), default=1)
    width, nodes, rows = max(150, min(230, 860 // (last + 1))), {}, 0
    pitch = max(width + 36, (_WIDTH - width) // last)

    def place(vertex: Vertex) -> float:
        nonlocal rows
        below = [place(child) for child in children.get(vertex, ())]
        rows += not below
        y = (below[0] + below[-1]) / 2 if below else (rows - 0.5) * _ROW
        nodes[vertex] = {
            "kind": vertex[0],
            "tenant": vertex[1],
            "name": vertex[2],
            "x": columns[vertex] * pitch,
            "y": y,
        }
        return y

    for root in roots:
        place(root)
    busiest = max((one.calls for one in edges.values()), default=1)
    lines = [
        {
            "near": nodes[near],
            "far": nodes[far],
            "figures": one,
            "weight": round(1 + 4 * (one.calls / busiest) ** 0.5, 1),
        }
        for near, far, one in links
    ]
    size = {"height": rows * _ROW, "width": width, "extent": last * pitch + width}
    return {"nodes": list(nodes.values()), "edges": lines, **size}


def _edges(
    routes: Mapping[tuple[Any, ...], Figures], spaces: Mapping[str, Space]
) -> dict[tuple[Vertex, Vertex], Figures]:
    """An ability stands for its agent, if only one offers it."""
    edges: dict[tuple[Vertex, Vertex], Figures] = {}
    for (tenant, caller, name), figures in routes.items():
        if tenant not in spaces or (target := spaces[tenant].targets.get(name)) is None:
            continue
        near: Vertex = ("agent" if caller in spaces[tenant].agents else "app", tenant, caller)
        far: Vertex = ("tool", tenant, name)
        if isinstance(target, AbilityTarget):
            far = ("agent", tenant, *target.offered) if len(target.offered) == 1 else ("ability", tenant, name)
        edges[near, far] = edges.get((near, far), Figures()) + figures
    return edges
