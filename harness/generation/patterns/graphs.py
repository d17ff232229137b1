"""Who refers to whom, among rules or schemas. Nothing here recurses, since chains may be long."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from typing import TypeVar

Node = TypeVar("Node", bound=Hashable)


def circles(edges: Mapping[Node, Collection[Node]], root: Node) -> Iterator[list[Node]]:
    """The strongly connected components that ``root`` reaches, each after those that it reaches."""
    # Tarjan's algorithm, with places in `unplaced` for its indices.
    unplaced, lowest, placed = [root], {root: 0}, set[Node]()
    path = [(root, 0, iter(edges[root]))]
    while path:
        node, place, successors = path[-1]
        for other in successors:
            if other not in lowest:
                lowest[other] = len(unplaced)
                path.append((other, len(unplaced), iter(edges[other])))
                unplaced.append(other)
                break
            if other not in placed:
                lowest[node] = min(lowest[node], lowest[other])
        else:
            path.pop()
            if lowest[node] == place:
                placed.update(circle := unplaced[place:])
                del unplaced[place:]
                yield circle
            else:
                lowest[path[-1][0]] = min(lowest[path[-1][0]], lowest[node])


def depth(edges: Mapping[Node, Collection[Node]], root: Node, weight: Callable[[Node], int]) -> int:
    """A bound on the weight of any path from ``root`` that visits no node twice."""
    depths: dict[Node, int] = {}
    for circle in circles(edges, root):
        below = max((depths.get(other, 0) for node in circle for other in edges[node]), default=0)
        depths.update(dict.fromkeys(circle, below + sum(map(weight, circle))))
    return depths[root]
