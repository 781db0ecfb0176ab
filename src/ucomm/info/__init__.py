"""What ``ucomm info`` prints."""

from collections.abc import Sequence


def table(rows: Sequence[Sequence[str]], indent: str = "", left: int | None = None) -> str:
    """Lines of aligned columns. Those after the first ``left`` are aligned on the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(width) if left is None or index < left else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ]
        lines.append(f"{indent}{'  '.join(cells)}".rstrip() + "\n")
    return "".join(lines)
