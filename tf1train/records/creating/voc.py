"""Pascal VOC XML, as labelImg writes it too."""

from pathlib import Path
from typing import Dict, List, Optional
from xml.etree import ElementTree

from tf1train.errors import DataError
from tf1train.records.creating.boxes import Annotated, Annotations, Box, declared_size
from tf1train.records.creating.finding import PictureFinder, visible_entries
from tf1train.records.creating.numbers import number
from tf1train.storage.text import read_bytes, read_text

_SPLITS = ("train", "val", "trainval", "test")


def read_voc(source: Path, images: Optional[Path]) -> Annotations:
    """`source` is a VOC folder, a folder of XML files, or one of them."""
    if source.is_file():
        folder, files = source.parent, [source]
    else:
        folder = next((each for each in visible_entries(source) if each.name.lower() == "annotations"), source)
        files = [each for each in visible_entries(folder) if each.suffix.lower() == ".xml"]
    if not files:
        raise DataError(f"{folder} holds no .xml files", "Give the folder that has them, or the one above Annotations.")
    root = folder.absolute().parent
    finder = PictureFinder([images] if images else [folder, root / "JPEGImages", root / "images", folder / "images"])
    found = Annotations()
    by_stem: Dict[str, Optional[Annotated]] = {}
    for file in files:
        try:
            found.pictures.append(_read_one(file, finder))
            by_stem[file.stem] = found.pictures[-1]
        except DataError as error:
            by_stem[file.stem] = None
            found.left_out.append(error.problem if str(file) in error.problem else f"{file}: {error.problem}")
    for listing in (source / "ImageSets" / "Main" / f"{name}.txt" for name in _SPLITS):
        listed = _listed(listing, by_stem, found.left_out) if listing.is_file() else []
        if listed:
            found.sets[listing.stem] = listed
    return found


def _listed(listing: Path, by_stem: Dict[str, Optional[Annotated]], left_out: List[str]) -> List[Annotated]:
    stems = [line.strip() for line in read_text(listing, largest_mib=256).split("\n") if line.strip()]
    stems = list(dict.fromkeys(stem if stem in by_stem else Path(stem).stem for stem in stems))
    left_out += [f"{listing}: there is no {stem}.xml" for stem in stems if stem not in by_stem]
    return [each for each in map(by_stem.get, stems) if each]


def _read_one(file: Path, finder: PictureFinder) -> Annotated:
    content = read_bytes(file, largest_mib=16)
    if b"<!ENTITY" in content.replace(b"\0", b""):
        raise DataError("it defines entities, which no annotation needs")
    try:
        root = ElementTree.fromstring(content.lstrip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise DataError(f"it is not well-formed UTF-8 XML: {error}") from None
    for element in root.iter():
        element.tag = element.tag.rpartition("}")[2].lower()
    if root.tag != "annotation":
        raise DataError(f"it holds <{root.tag}>, not <annotation>")
    # Files get renamed in pairs, and the name inside stays behind.
    named = _text(root, "filename")
    picture = finder.find(file.stem) or (finder.find(named, by_last_part=True) if named else None)
    if not picture:
        raise DataError(finder.missing(named or f"{file.stem}.jpg"))
    size = declared_size(_text(root, "size/width"), _text(root, "size/height"))
    return Annotated(str(file), picture, [_box(each) for each in root.iter("object")], size)


def _box(element: ElementTree.Element) -> Box:
    corners = tuple(
        number(_text(element, f"bndbox/{key}"), f"a box's {key}") for key in ("xmin", "ymin", "xmax", "ymax")
    )
    return Box(_text(element, "name"), corners, difficult=_text(element, "difficult").lower() in ("1", "true"))


def _text(element: ElementTree.Element, path: str) -> str:
    return (element.findtext(path) or "").strip()
