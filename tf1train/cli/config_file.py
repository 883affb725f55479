"""`--config FILE.yaml`: the same names as the flags."""

from typing import List

import yaml

from tf1train.cli.flags import Given, normal_name
from tf1train.errors import UsageError
from tf1train.storage.yaml_nodes import is_empty, is_in_curly_quotes, read_yaml

_FORM = "Write one `name: value` a line, with the names of the flags."


def read_config(path: str) -> List[Given]:
    """Values stay text, as on the command line, so YAML's guesses (1e-3 a string, 010 octal) never apply."""
    document = read_yaml(path)
    if not isinstance(document, yaml.MappingNode):
        raise UsageError(f"{path}: it holds no list of settings", _FORM)
    given, seen = [], set()
    for key, value in document.value:
        place = f"{path}, line {key.start_mark.line + 1}: "
        items = value.value if isinstance(value, yaml.SequenceNode) else [value]
        if not all(isinstance(node, yaml.ScalarNode) for node in [key, *items]):
            raise UsageError(f"{place}settings cannot be nested", _FORM)
        name = normal_name(key.value)
        if name in seen or name == "config":
            raise UsageError(f"{place}{name} " + ("is given twice" if name in seen else "cannot name another file"))
        seen.add(name)
        if not is_empty(value):
            given.append(Given(name, ",".join(_text(item, place) for item in items), place))
    return given


def _text(node: yaml.ScalarNode, place: str) -> str:
    if is_in_curly_quotes(node):
        raise UsageError(f"{place}{node.value} is in curly quotes", "Use straight quotes, or none.")
    return node.value
