"""Annotated pictures as the Object Detection API's records, whichever format they came in."""

import hashlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Callable, Dict, List, Optional, Tuple

import numpy as np

from tf1train.errors import DataError
from tf1train.records.creating.classes import Classes
from tf1train.records.creating.numbers import number
from tf1train.records.creating.writing import Features
from tf1train.records.pictures import read_for_a_record

Size = Tuple[int, int]  # Width and height.

_MOST_OVERHANG = 0.1  # Of the picture's side. Past that, the box was drawn on another picture.


@dataclass
class Box:
    label: str
    corners: Tuple[float, ...]  # xmin, ymin, xmax, ymax
    difficult: bool = False
    is_crowd: bool = False
    area: Optional[float] = None
    mask: Optional[Callable[[Size], bytes]] = None  # Makes a PNG.


@dataclass
class Annotated:
    place: str
    file: Path
    boxes: List[Box]
    size: Optional[Size] = None  # As the annotation gives it.
    source_id: str = ""
    in_fractions: bool = False


@dataclass
class Annotations:
    """What one input holds."""

    pictures: List[Annotated] = field(default_factory=list)
    left_out: List[str] = field(default_factory=list)
    sets: Dict[str, List[Annotated]] = field(default_factory=dict)  # If it has a split of its own.
    ids: Dict[str, int] = field(default_factory=dict)  # If it numbers its classes.


def declared_size(width: object, height: object) -> Optional[Size]:
    """Some tools write 0 where they could not tell."""
    size = (round(number(width or 0, "the width")), round(number(height or 0, "the height")))
    return size if min(size) > 0 else None


class BoxRecords:
    """Makes records, and remembers where it had to mend something."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self.mended: Dict[str, Dict[str, int]] = {
            "zero-size boxes dropped": {},
            "boxes cut at the picture's edge": {},
            "pictures resized since they were annotated": {},
        }

    def __call__(self, annotated: Annotated) -> Features:
        try:
            return self._features(annotated)
        except DataError as error:
            raise DataError(f"{annotated.place}: {error.problem}") from None

    def _features(self, annotated: Annotated) -> Features:
        picture = read_for_a_record(annotated.file, annotated.size)
        frame = (1, 1) if annotated.in_fractions else _frame(annotated.size, picture.size)
        exact = np.reshape([_fractions(box, frame) for box in annotated.boxes], [-1, 4])
        corners = exact.clip(0, 1).astype(np.float32)
        kept = (corners[:, 2:] > corners[:, :2]).all(axis=1)
        boxes, corners = [box for box, keep in zip(annotated.boxes, kept) if keep], corners[kept]
        names = [self._classes.name_of(box.label) for box in boxes]
        counts = [
            (~kept).sum(),
            ((exact < 0) | (exact > 1)).any(axis=1)[kept].sum(),
            frame not in ((1, 1), picture.size),
        ]
        for images, count in zip(self.mended.values(), counts):
            if count:
                images[annotated.file.name] = int(count)
        name = annotated.file.name.encode(errors="replace")
        features = {
            "image/encoded": [picture.content],
            "image/format": [picture.format.encode()],
            "image/filename": [name],
            "image/source_id": [annotated.source_id.encode(errors="replace") or name],
            "image/key/sha256": [hashlib.sha256(picture.content).hexdigest().encode()],
            "image/width": np.array([picture.size[0]]),
            "image/height": np.array([picture.size[1]]),
            **{f"image/object/bbox/{key}": corners[:, at] for at, key in enumerate(["xmin", "ymin", "xmax", "ymax"])},
            "image/object/class/text": [each.encode(errors="replace") for each in names],
            "image/object/class/label": np.array([self._classes.ids[each] for each in names], np.int64),
            "image/object/difficult": np.array([box.difficult for box in boxes], np.int64),
            "image/object/is_crowd": np.array([box.is_crowd for box in boxes], np.int64),
        }
        if all(box.area is not None for box in boxes) and not annotated.in_fractions:
            features["image/object/area"] = np.array([box.area for box in boxes], np.float32)
        if any(box.mask for box in boxes):
            if annotated.in_fractions:
                raise DataError("its boxes are fractions of the picture, and masks need pixels")
            if frame != picture.size:
                raise DataError(f"its masks are for a picture of {frame[0]}x{frame[1]}, and it has been resized")
            features["image/object/mask"] = [box.mask(frame) for box in boxes if box.mask]
        return features


def _frame(declared: Optional[Size], actual: Size) -> Size:
    """The size that the boxes were drawn on."""
    if declared and abs(declared[0] * actual[1] / (declared[1] * actual[0]) - 1) > 0.02:
        raise DataError("it is for a picture of {}x{}, and the picture is {}x{}".format(*declared, *actual))
    return declared or actual


def _fractions(box: Box, frame: Size) -> np.ndarray:
    corners = np.divide(box.corners, frame * 2)
    where = "the box with x from {0:g} to {2:g} and y from {1:g} to {3:g}".format(*box.corners)
    if (corners[:2] > corners[2:]).any():
        raise DataError(f"{where} has its corners swapped")
    if corners.min() < -_MOST_OVERHANG or corners.max() > 1 + _MOST_OVERHANG:
        raise DataError(f"{where} lies outside the picture, which is {frame[0]}x{frame[1]}")
    return corners
