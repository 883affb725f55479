"""A CSV with a row for each box."""

from pathlib import Path
from typing import Dict, List, Optional, Tuple

from tf1train.errors import DataError
from tf1train.records.creating.boxes import Annotated, Annotations, Box, declared_size
from tf1train.records.creating.finding import PictureFinder
from tf1train.records.creating.numbers import number, without_grouping
from tf1train.records.creating.tables import ROWS_ABOVE_A_HEADER, Row, read_rows

_CORNERS = ("xmin", "ymin", "xmax", "ymax")
_HEADINGS = {
    "filename": "filename file image imagename imagepath imagefile imageid img path filepath frame",
    "class": "class label classname labelname category categoryname name classes labels",
    "xmin": "xmin x1 left",
    "ymin": "ymin y1 top",
    "xmax": "xmax x2 right",
    "ymax": "ymax y2 bottom",
    "width": "imagewidth imgwidth width",
    "height": "imageheight imgheight height",
    "difficult": "difficult",
}
_FORM = "Its header must name the columns filename, class, xmin, ymin, xmax and ymax, in any order."


def read_box_table(source: Path, images: Optional[Path]) -> Annotations:
    rows = read_rows(str(source))
    at, columns = _find_header(source, rows)
    header = rows[at].cells
    folder = source.parent
    finder = PictureFinder([images] if images else [folder, folder / "images", folder / "JPEGImages", Path()])
    by_name: Dict[str, List[Row]] = {}
    found = Annotations()
    numeric = [column for key, column in columns.items() if key in (*_CORNERS, "width", "height")]
    for row in without_grouping(rows[at + 1 :], numeric):
        if row.cells != header:  # Files that were joined repeat it.
            by_name.setdefault(row.cell(columns["filename"]), []).append(row)
    found.left_out += [f"{row.place}: it names no file" for row in by_name.pop("", [])]
    for name, own_rows in by_name.items():
        try:
            found.pictures.append(_annotated(name, own_rows, columns, finder))
        except DataError as error:
            found.left_out.append(error.problem)
    return found


def _find_header(source: Path, rows: List[Row]) -> Tuple[int, Dict[str, int]]:
    """It may stand below a title."""
    for at, row in enumerate(rows[:ROWS_ABOVE_A_HEADER]):
        columns = {key: column for key, names in _HEADINGS.items() for column in row.columns_called(names)[:1]}
        if set(_CORNERS) & set(columns):
            others = [column for column, heading in enumerate(row.cells) if heading and column not in columns.values()]
            if "class" not in columns and len(others) == 1:
                columns["class"] = others[0]
            missing = [key for key in ("filename", "class", *_CORNERS) if key not in columns]
            if missing:
                raise DataError(f"{row.place}: there is no column for {', '.join(missing)}", _FORM)
            return at, columns
    raise DataError(f"{source} has no header", _FORM)


def _annotated(name: str, rows: List[Row], columns: Dict[str, int], finder: PictureFinder) -> Annotated:
    """One bad row costs the whole picture: a missing box would teach that its object is background."""
    row = rows[0]
    try:
        file = finder.find(name, by_last_part=True)
        if not file:
            raise DataError(finder.missing(name))
        boxes, sizes = [], set()
        for row in rows:
            cells = {key: row.cell(column) for key, column in columns.items()}
            sizes.add(declared_size(cells.get("width"), cells.get("height")))
            if any(cells[key] for key in _CORNERS):  # Or the row stands for a picture with nothing in it.
                corners = tuple(number(cells[key], key) for key in _CORNERS)
                boxes.append(Box(cells["class"], corners, cells.get("difficult", "").lower() in ("1", "true")))
    except DataError as error:
        raise DataError(f"{row.place}: {error.problem}") from None
    size = sizes.pop() if len(sizes) == 1 else None
    if size and boxes and _is_size_of(boxes[0], size):
        size = None
    return Annotated(f"{rows[0].place} ({name})", file, boxes, size)


def _is_size_of(box: Box, size: Tuple[int, int]) -> bool:
    """In some tables, width and height are the box's."""
    xmin, ymin, xmax, ymax = box.corners
    return abs(xmax - xmin - size[0]) <= 1 and abs(ymax - ymin - size[1]) <= 1
