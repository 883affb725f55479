"""Users' YAML, or JSON, as nodes, which keep their text and their lines."""

import codecs
import re
from typing import Optional

import yaml

from tf1train.errors import DataError, UsageError
from tf1train.storage.text import read_bytes

BOOLEANS = {
    **dict.fromkeys(["true", "t", "yes", "on", "1"], True),
    **dict.fromkeys(["false", "f", "no", "off", "0"], False),
}
_LARGEST_MIB = 1
# A copy from a web page has no-break spaces where YAML needs plain ones.
_LAYOUT = re.compile(rb"(?m)^(?: |-|\xc2\xa0)+|:(?: |\xc2\xa0)+")


def read_yaml(path: str) -> Optional[yaml.Node]:
    try:
        content = _LAYOUT.sub(lambda gap: gap[0].replace(b"\xc2\xa0", b" "), read_bytes(path, _LARGEST_MIB))
        if content.lstrip(codecs.BOM_UTF8 + b" \t\r\n").startswith(b"{"):
            content = content.replace(b"\t", b" ")  # JSON may be indented with tabs.
        return yaml.compose(content, yaml.SafeLoader)
    except DataError as error:
        raise UsageError(error.problem, error.advice) from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        advice = "Write `name: value`, indent with spaces and not tabs, and leave out any ``` or // lines."
        raise UsageError(f"{path}{line}: this is not YAML: {error.problem}", advice) from None
    except (yaml.YAMLError, ValueError):
        raise UsageError(f"{path}: this is not UTF-8 text", "Save it as UTF-8.") from None
    except RecursionError:
        raise UsageError(f"{path}: its values are nested hundreds deep", "Is it the right file?") from None


def is_empty(node: yaml.Node) -> bool:
    return node.tag.endswith(":null")


def is_in_curly_quotes(node: yaml.ScalarNode) -> bool:
    return node.value[:1] in ("\u201c", "\u201d", "\u2018", "\u2019")
