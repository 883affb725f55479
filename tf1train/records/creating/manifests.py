"""A list of examples with bars between its columns, as Tacotron's train.txt is, or any other table."""

import re
from dataclasses import replace
from pathlib import Path
from typing import List, Optional, Sequence

from tf1train.records.creating.tables import ROWS_ABOVE_A_HEADER, Row, heading_of, read_rows, read_table_text

_LINES_TO_JUDGE_BY = 200


def read_manifest(path: Path, names: Sequence[str]) -> List[Row]:
    """The cells come in the order of `names`. A header, which is optional, may give another order and more columns."""
    lines = [line.strip().rstrip("|") for line in read_table_text(path).split("\n")]
    seen = [line for line in lines[:_LINES_TO_JUDGE_BY] if line]
    has_bars = len(names) == 1 or 2 * sum("|" in line for line in seen) >= len(seen)

    def split_at_bars(columns: int) -> List[Row]:
        rows = (Row(f"{path}, line {at}", _cells(line, columns), "|") for at, line in enumerate(lines, 1))
        return [row for row in rows if any(row.cells) and row.cells != ["sep="]]

    rows = split_at_bars(0) if has_bars else read_rows(str(path))
    at = _find_header(rows, names)
    if has_bars:
        rows = split_at_bars(len(names) if at is None else len(rows[at].cells))
    if at is None:
        return rows
    order, header = rows[at].columns_called(" ".join(map(heading_of, names))), rows[at].cells
    return [replace(row, cells=[row.cell(each) for each in order]) for row in rows[at:] if row.cells != header]


def _find_header(rows: List[Row], names: Sequence[str]) -> Optional[int]:
    wanted = " ".join(map(heading_of, names))
    top = enumerate(rows[:ROWS_ABOVE_A_HEADER])
    return next((at for at, row in top if len(row.columns_called(wanted)) == len(names)), None)


def _cells(line: str, columns: int) -> List[str]:
    """The last column may hold more bars. Quotes are part of the text, unless a CSV writer must have added them."""
    cells = [cell.strip() for cell in line.split("|", columns - 1)]
    quoted = [bool(re.fullmatch(r'"([^"]|"")*"', cell)) for cell in cells]
    return [
        cell[1:-1].replace('""', '"') if is_quoted and ('""' in cell or (len(cells) > 1 and all(quoted))) else cell
        for cell, is_quoted in zip(cells, quoted)
    ]
