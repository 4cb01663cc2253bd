"""Splits a docstring into what it says of the tool and of each parameter."""

from __future__ import annotations

import inspect
import re
import textwrap

_HEADING = r"(?:Args|Arguments|Parameters|Keyword Args)"
_STYLES = (
    # Each style has a pattern for its section and one for an entry in it: Google, NumPy, Sphinx.
    (rf"^{_HEADING}:[ \t]*\n((?:[ \t]+.*\n|\n)+)", r"^\**(\w+)(?: *\(.*?\))?:(.*\n(?:[ \t]+.*\n)*)"),
    (rf"^{_HEADING}\n-+\n((?:(?!.+\n-+\n).*\n)+)", r"^\**(\w+)(?: *:.*)?\n((?:[ \t]+.*\n)+)"),
    (r"^((?::(?:param|type) .*\n(?:[ \t]+.*\n)*)+)", r"^:param (?:[^:\n]* )?(\w+):(.*\n(?:[ \t]+.*\n)*)"),
)


def split(docstring: str | None) -> tuple[str, dict[str, str]]:
    """The text without its list of parameters, and that list by name."""
    text, described = inspect.cleandoc(docstring or "") + "\n", {}
    for section, entry in _STYLES:
        for body in re.findall(section, text, re.MULTILINE):
            for name, words in re.findall(entry, textwrap.dedent(body), re.MULTILINE):
                described[name] = " ".join(words.split())
        text = re.sub(section, "", text, flags=re.MULTILINE)
    return text.strip(), described
