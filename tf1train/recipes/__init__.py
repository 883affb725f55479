"""The built-in models. Each subpackage has a `recipe`."""
