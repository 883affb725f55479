"""Numbers as annotation tools and spreadsheets write them."""

import math
import re
import unicodedata
from dataclasses import replace
from typing import Collection, List

from tf1train.errors import DataError
from tf1train.records.creating.tables import Row

_GROUPED = r"[+-]?[1-9]\d{{0,2}}(?:{0}\d{{3}})+(?:{1}\d*)?"
_WRITTEN_WITH = {  # By decimal mark.
    ".": re.compile(r"[+-]?\d*\.?\d*|" + _GROUPED.format("[, ']", r"\.")),
    ",": re.compile(r"[+-]?\d*,?\d*|" + _GROUPED.format("[. ']", ",")),
}


def number(text: object, what: str) -> float:
    """With a decimal point or comma, and no grouping."""
    try:
        value = float(str(text).replace(",", "."))
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise DataError(f"{what} is missing" if text in (None, "") else f"{what} is {str(text)[:40]!r}, not a number")
    return value


def without_grouping(rows: List[Row], columns: Collection[int]) -> List[Row]:
    """Whether 1,600 is a thousand times 1.6 is told by the table's other numbers."""
    cells = [(row, unicodedata.normalize("NFKC", row.cell(column))) for row in rows for column in columns]
    marks = {text: {mark for mark, form in _WRITTEN_WITH.items() if form.fullmatch(text)} for _, text in cells}
    proven = {mark for fitting in marks.values() if len(fitting) == 1 for mark in fitting}
    plain = {}
    for row, text in cells:
        fitting = marks[text]
        if len(fitting) > 1 and re.search("[.,]", text):
            # Scripts write 1.600 for 1.6. Only a spreadsheet that separates with semicolons may mean 1600.
            fitting = proven or ({"."} if "." in text and row.separator != ";" else fitting)
            if len(fitting) > 1:
                raise DataError(
                    f"{row.place}: {text} may be {float(text.replace(',', '.')):g} or {re.sub('[.,]', '', text)}",
                    "Save the numbers with no thousands separator, or with other than three decimals.",
                )
        plain[text] = re.sub(rf"[^\d+\-{min(fitting)}]", "", text) if fitting else text
    return [
        replace(
            row,
            cells=[
                plain[unicodedata.normalize("NFKC", cell)] if at in columns else cell
                for at, cell in enumerate(row.cells)
            ],
        )
        for row in rows
    ]
