"""The configs, and all that builds tf1train again. An installed copy has them inside; setup.py puts them there."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parent
INSTALLED_AS = "checkout"
ROOT = PACKAGE / INSTALLED_AS if (PACKAGE / INSTALLED_AS).is_dir() else PACKAGE.parent
NAMES = [
    "CMakeLists.txt",
    "LICENSE",
    "Makefile",
    "README.md",
    "configs",
    "csrc",
    "pyproject.toml",
    "requirements",
    "scripts",
    "setup.py",
]
