"""The geometry of the charts. Templates draw it as SVG, which needs no script and no inline style."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

from agent_reach.catalog.snapshot import Space
from agent_reach.catalog.targets import AbilityTarget
from agent_reach.records.sums import Figures

_ROW = 34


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
    """Apps, then agents by their distance from an app, then tools. An ability stands for the agent that offers it."""
    edges: dict[tuple[Any, Any], Figures] = {}
    for (tenant, caller, name), figures in routes.items():
        space = spaces.get(tenant)
        target = space.targets.get(name) if space else None
        if space is None or target is None:
            continue
        far: tuple[str, ...] = ("tool", tenant, name)
        if isinstance(target, AbilityTarget):
            far = ("agent", tenant, *target.offered) if len(target.offered) == 1 else ("ability", tenant, name)
        near = ("agent" if caller in space.agents else "app", tenant, caller)
        if near != far:
            edges[near, far] = edges.get((near, far), Figures()) + figures
    depth = {node: int(node[0] != "app") for edge in edges for node in edge}
    for _ in range(2):
        depth |= {far: max(depth[one] for one, other in edges if other == far) + 1 for _, far in edges}
    last = max((min(level, 3) for node, level in depth.items() if node[0] != "tool"), default=0) + 1
    levels = {node: last if node[0] == "tool" else min(level, 3) for node, level in depth.items()}
    columns = sorted(set(levels.values()))
    sizes, placed = Counter(levels.values()), Counter[int]()
    height, width = _ROW * max(sizes.values(), default=1), min(230, 800 // max(len(columns), 1))
    nodes = {}
    for node, level in levels.items():
        x = columns.index(level) * (1100 - width) / max(len(columns) - 1, 1)
        y = (placed[level] + 0.5) * height / sizes[level]
        placed[level] += 1
        nodes[node] = {"kind": node[0], "tenant": node[1], "name": node[2], "x": round(x), "y": round(y)}
    busiest = max((one.calls for one in edges.values()), default=1)
    lines = [
        {
            "near": nodes[near],
            "far": nodes[far],
            "figures": one,
            "weight": round(1 + 4 * (one.calls / busiest) ** 0.5, 1),
        }
        for (near, far), one in edges.items()
    ]
    return {"nodes": list(nodes.values()), "edges": lines, "height": height, "width": width}
