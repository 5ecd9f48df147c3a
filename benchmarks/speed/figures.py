"""The measurements, and their table."""

import statistics
from collections import defaultdict

Row = dict[str, list[float]]
Figures = dict[str, Row]
"""Row to column to each run's value."""


def new_figures() -> Figures:
    return defaultdict(lambda: defaultdict(list))


def print_table(figures: Figures) -> None:
    def number(value: float) -> str:
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"

    def cell(values: list[float]) -> str:
        spread = f" ({number(min(values))} to {number(max(values))})" if len(values) > 1 else ""
        return number(statistics.median(values)) + spread if values else ""

    columns = list(dict.fromkeys(column for row in figures.values() for column in row))
    rows = [[name, *(cell(row.get(column, [])) for column in columns)] for name, row in figures.items()]
    for cells in (["", *columns], ["---"] * (len(columns) + 1), *rows):
        print(f"| {' | '.join(cells)} |", flush=True)
