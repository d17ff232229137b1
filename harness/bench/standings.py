"""Results with a row for each contender, as a comparison of ports is read."""

from __future__ import annotations

from dataclasses import dataclass

from harness.bench.results import Cell, PartVerdict, Results


@dataclass(frozen=True)
class Standing:
    """One model and workload. What a contender does not offer is left out."""

    threads: list[int]
    rows: dict[str, dict[int, Cell]]  # by contender, fastest first, then by thread count

    @property
    def cells(self) -> list[Cell]:
        return [cell for row in self.rows.values() for cell in row.values()]


def standings(results: Results) -> list[Standing]:
    tables: dict[tuple[str, str], dict[str, dict[int, Cell]]] = {}
    for cell in results.cells:
        if cell.offered:
            rows = tables.setdefault((cell.model, cell.description), {})
            rows.setdefault(cell.backend, {})[cell.threads] = cell
    return [
        Standing(
            sorted({threads for row in rows.values() for threads in row}),
            dict(sorted(rows.items(), key=lambda item: -_best(item[1]))),
        )
        for rows in tables.values()
    ]


def _best(row: dict[int, Cell]) -> float:
    return max(cell.tokens_per_s or 0 for cell in row.values())


def language(results: Results, name: str) -> str:
    return "backend" if name in results.backends else results.about(name).get("language", "")


def verdict(results: Results, name: str) -> str:
    """A few words on what checking found. A backend is timed only once it has passed."""
    if name in results.backends:
        return "passes" * any(cell.samples for cell in results.cells if cell.backend == name)
    parts = results.about(name).get("verdicts", {})
    counts = [f"{part} ({len(each['faults'])})" for part, each in parts.items() if each["faults"]]
    if counts:
        return f"fails {', '.join(counts)}"
    if any(part["not_offered"] for part in parts.values()):
        return "passes what it offers"
    return "passes" if parts else ""


def part_verdict(part: PartVerdict) -> str:
    missing = len(part["not_offered"])
    if not (part["passed"] or part["faults"]):
        return "not offered" if missing else "not checked"
    outcome = f"fails {', '.join(part['faults'])}" if part["faults"] else "passes"
    return f"{outcome}; {missing} not offered" if missing else outcome
