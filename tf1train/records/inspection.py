"""What a set of records holds: schema, counts, label histograms, one record, sample images."""

import base64
import collections
import contextlib
import math
import random
from dataclasses import dataclass, field
from typing import Any, Counter, Dict, Iterator, List, Optional, Sequence, Set, Tuple

from tf1train import _native
from tf1train.console import progress_bar
from tf1train.errors import DataError, UsageError
from tf1train.records.parallel import for_each_file
from tf1train.records.shard import scan
from tf1train.records.tools import Report
from tf1train.wording import counted

_MOST_DISTINCT_VALUES = 2000
_MOST_FEATURES = 10_000
_LONGEST_TEXT_LABEL = 64
_IMAGE_FORMATS = {b"\xff\xd8\xff": "JPEG", b"\x89PN": "PNG", b"GIF": "GIF", b"RIF": "WebP"}

Typed = Tuple[str, list]


@dataclass
class _Range:
    least: Any = None
    most: Any = None

    def include(self, values: Sequence[Any]) -> None:
        known = [] if self.least is None else [self.least, self.most]
        if values:
            self.least, self.most = min([*values, *known]), max([*values, *known])

    def to_json(self) -> Optional[List[Any]]:
        return None if self.least is None else [self.least, self.most]


@dataclass
class _FeatureSummary:
    records: int = 0
    types: Set[str] = field(default_factory=set)
    formats: Set[str] = field(default_factory=set)
    lengths: _Range = field(default_factory=_Range)
    steps: _Range = field(default_factory=_Range)
    numbers: _Range = field(default_factory=_Range)
    sizes: _Range = field(default_factory=_Range)
    not_finite: int = 0
    histogram: Optional[Counter] = field(default_factory=collections.Counter)

    def include(self, kind: str, values: list) -> None:
        self.types.add(kind)
        self.lengths.include([len(values)])
        if kind == "bytes":
            self.sizes.include([len(value) for value in values])
            self.formats.update(_IMAGE_FORMATS[value[:3]] for value in values if value[:3] in _IMAGE_FORMATS)
            values = [_as_text(value) if len(value) <= _LONGEST_TEXT_LABEL else None for value in values]
        else:
            finite = list(filter(math.isfinite, values))
            self.not_finite += len(values) - len(finite)
            self.numbers.include(finite)
        if self.histogram is not None:
            self.histogram.update(values)
            if kind == "float" or None in self.histogram or len(self.histogram) > _MOST_DISTINCT_VALUES:
                self.histogram = None

    def to_json(self) -> Dict[str, Any]:
        ordered = sorted((self.histogram or {}).items(), key=lambda item: (isinstance(item[0], str), item[0]))
        fields = {
            "type": " or ".join(sorted(self.types)),
            "records": self.records,
            "steps": self.steps.to_json(),
            "values": self.lengths.to_json(),
            "range": self.numbers.to_json(),
            "bytes": self.sizes.to_json(),
            "image_formats": sorted(self.formats) or None,
            "not_finite": self.not_finite or None,
            "histogram": {str(value): count for value, count in ordered} or None,
        }
        return {name: value for name, value in fields.items() if value is not None}


def _as_text(value: bytes) -> Optional[str]:
    with contextlib.suppress(UnicodeDecodeError):
        text = value.decode()
        if "".join(text.split()).isprintable():
            return text
    return None


def _parse(record: bytes) -> Optional[Tuple[Dict[str, Typed], Dict[str, List[Typed]]]]:
    try:
        features, feature_lists = _native.parse_example(record)
    except DataError:
        return None
    return (features, feature_lists) if features or feature_lists else None


class Inspection:
    """Counts every record, and parses up to `limit` of them, spread evenly over the files."""

    def __init__(self, files: Sequence[str], limit: int) -> None:
        self.reports = for_each_file(lambda path: Report.of(path, scan(path, verify=False)), files, "counting")
        self._total = sum(report.records + len(report.damage) for report in self.reports)
        self._limit = min(limit or self._total, self._total)
        self.unreadable: List[str] = []

    def sample(self, count: int) -> Iterator[bytes]:
        """One record from each of `count` equal stretches. A fixed stride could fall in step with the labels."""
        count = min(count, self._total)
        draw = random.Random(0).randrange
        numbers = (draw(part * self._total // count, (part + 1) * self._total // count) for part in range(count))
        for shard, record in self._locate(numbers):
            try:
                yield shard.read(record)
            except DataError as error:
                self.unreadable.append(error.problem)

    def _locate(self, ascending: Iterator[int]) -> Iterator[Tuple[_native.Shard, int]]:
        reports = iter(self.reports)
        start = end = 0
        shard = None
        for number in ascending:
            while number >= end:
                report = next(reports)
                start, end, shard = end, end + report.records + len(report.damage), None
            if shard is None:
                shard = scan(report.path, verify=False)
            yield shard, number - start

    def summary(self) -> Dict[str, Any]:
        features: Dict[str, _FeatureSummary] = collections.defaultdict(_FeatureSummary)
        feature_lists: Dict[str, _FeatureSummary] = collections.defaultdict(_FeatureSummary)
        kinds: Counter = collections.Counter()
        with progress_bar("reading", self._limit, " records") as bar:
            for record in self.sample(self._limit):
                bar.update()
                parsed = _parse(record)
                kinds["other" if not parsed else "SequenceExample" if parsed[1] else "Example"] += 1
                for name, typed in parsed[0].items() if parsed else ():
                    features[name].records += 1
                    features[name].include(*typed)
                for name, steps in parsed[1].items() if parsed else ():
                    feature_lists[name].records += 1
                    feature_lists[name].steps.include([len(steps)])
                    for typed in steps:
                        feature_lists[name].include(*typed)
                if len(features) + len(feature_lists) > _MOST_FEATURES:
                    raise DataError(f"the records have more than {_MOST_FEATURES:,} features", "Show one: --record 0")
        damage = [damage.message for report in self.reports for damage in report.damage]
        return {
            "files": len(self.reports),
            "compression": sorted({str(report.compression) for report in self.reports}),
            "bytes": sum(report.bytes for report in self.reports),
            "records": sum(report.records for report in self.reports),
            "records_read": sum(kinds.values()),
            "kinds": dict(kinds),
            "features": {name: features[name].to_json() for name in sorted(features)},
            "feature_lists": {name: feature_lists[name].to_json() for name in sorted(feature_lists)},
            "damage": list(dict.fromkeys(damage + self.unreadable)),
        }

    def record(self, number: int) -> Dict[str, Any]:
        """Record `number`, counted across the files."""
        if not 0 <= number < self._total:
            raise UsageError(
                f"there is no record {number}", f"The files hold {counted(self._total, 'record')}, from 0."
            )
        shard, record = next(self._locate(iter([number])))
        return record_to_json(shard.read(record))


def record_to_json(record: bytes) -> Dict[str, Any]:
    parsed = _parse(record)
    if not parsed:
        return {"record": _value_to_json(record)}

    def typed(kind: str, values: list) -> Dict[str, list]:
        return {kind: [_value_to_json(value) for value in values]}

    result: Dict[str, Any] = {"features": {name: typed(*parsed[0][name]) for name in sorted(parsed[0])}}
    if parsed[1]:
        result["feature_lists"] = {name: [typed(*step) for step in parsed[1][name]] for name in sorted(parsed[1])}
    return result


def _value_to_json(value: Any) -> Any:
    if isinstance(value, bytes):
        text = _as_text(value)
        return {"base64": base64.b64encode(value).decode()} if text is None else text
    return value if math.isfinite(value) else str(value)
