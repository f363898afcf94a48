"""Prints the Markdown tables of the suites."""


def print_table(title: str, columns: dict[str, dict[str, str]]) -> None:
    """Print a table that is given as {column: {row: cell}}."""
    print(f"\n{title}\n\n| | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        print(f"| {row} | {' | '.join(column.get(row, '') for column in columns.values())} |", flush=True)


def print_rows(title: str, rows: dict[str, dict[str, str]]) -> None:
    """Print a table that is given as {row: {column: cell}}."""
    headings = dict.fromkeys(heading for cells in rows.values() for heading in cells)
    print_table(title, {at: {row: cells.get(at, "") for row, cells in rows.items()} for at in headings})


def against_first(times: dict[str, float]) -> dict[str, str]:
    """Format each time in milliseconds, with its speed-up over the first."""
    first = next(iter(times.values()))
    return {name: f"{ms:.1f} ms ({first / ms:.1f}x)" for name, ms in times.items()}
