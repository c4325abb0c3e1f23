"""The version of this code, which may not be that of the installed package. A test holds it to pyproject.toml."""

VERSION = "0.3.0"
