"""Detection records and their label map, from one input or several."""

import functools
from typing import Dict, List, Mapping, Optional

from tf1train.console import log
from tf1train.errors import DataError
from tf1train.records.creating.boxes import Annotated, Annotations, BoxRecords
from tf1train.records.creating.classes import Classes
from tf1train.records.creating.splitting import split
from tf1train.records.creating.writing import Output, Written
from tf1train.records.parallel import in_parallel
from tf1train.storage.paths import file_size
from tf1train.wording import first_few


def write(
    inputs: Mapping[str, Annotations], classes: Optional[Classes], output: Output, eval_share: float, seed: int
) -> Written:
    found = list(inputs.values())
    for each in found:
        _notice_fractions(each.pictures)
    classes = classes or _classes_of(inputs)
    classes.warn_of_unused(box.label for each in found for picture in each.pictures for box in picture.boxes)
    if not classes.ids and any(each.pictures for each in found):
        raise DataError("none of the pictures has a box with a class", "Check the annotations.")
    sets = {name: each.pictures for name, each in inputs.items()}
    if len(found) == 1:
        sets = found[0].sets or split(found[0].pictures, eval_share, seed, _first_label)
    records = BoxRecords(classes)
    written = output.write(
        sets,
        functools.partial(in_parallel, records),
        lambda picture: file_size(picture.file),
        {"label_map.pbtxt": classes.label_map or _label_map_text(classes.ids)},
        [problem for each in found for problem in each.left_out],
    )
    written.left_out = list(dict.fromkeys(written.left_out))  # A picture may be in several sets.
    for what, images in records.mended.items():
        if images:
            log.warning(f"{what}: {sum(images.values()):,}, in {first_few(sorted(images), 5, ', ')}")
    log.info(f"num_classes: {max(classes.ids.values())} ({first_few(list(classes.ids), 10, ', ')})")
    return written


def _notice_fractions(pictures: List[Annotated]) -> None:
    """Some tools give corners as fractions of the picture, whatever the format asks for."""
    boxes = [box for picture in pictures for box in picture.boxes]
    if boxes and max(corner for box in boxes for corner in box.corners) < 2:
        for picture in pictures:
            picture.in_fractions = True


def _first_label(picture: Annotated) -> str:
    return picture.boxes[0].label if picture.boxes else ""


def _classes_of(inputs: Mapping[str, Annotations]) -> Classes:
    numberings = [each.ids for each in inputs.values()]
    if numberings[0] and all(ids == numberings[0] for ids in numberings):
        return Classes(numberings[0])
    pictures = [picture for each in inputs.values() for picture in each.pictures]
    return Classes.found_in({box.label for picture in pictures for box in picture.boxes}, first_id=1)


def _label_map_text(ids: Dict[str, int]) -> str:
    def quoted(name: str) -> str:
        return '"' + name.replace("\\", "\\134").replace('"', '\\"') + '"'

    return "".join(f"item {{\n  id: {number}\n  name: {quoted(name)}\n}}\n" for name, number in ids.items())
