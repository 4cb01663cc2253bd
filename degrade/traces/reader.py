"""Reads trace files a line at a time."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

import attrs
import msgspec

from degrade.core.errors import DegradeError
from degrade.traces.format import VERSION, Line

MAX_LINE = 1_000_000
"""Characters. A real line has about 250."""

_PROGRESS_LINES = 10_000


class TraceError(DegradeError):
    """A trace cannot be read, or lacks what was asked for."""


class _Versioned(msgspec.Struct):
    v: int


@attrs.define
class Skipped:
    """The lines of one file that were not events."""

    path: str
    first_line: int
    reason: str
    lines: int = 0


@attrs.define
class Reader:
    """The events of several files, in the order written. Damaged lines are counted in `skipped`."""

    paths: Sequence[str | os.PathLike[str]]
    progress: Callable[[int], object] = lambda characters: None
    """Told now and then how much has been read."""
    skipped: list[Skipped] = attrs.field(factory=list, init=False)
    _characters: int = attrs.field(default=0, init=False)

    def __iter__(self) -> Iterator[Line]:
        # Overlapping globs name a file twice, which would double its figures.
        for path in {os.path.realpath(path): os.fspath(path) for path in self.paths}.values():
            yield from self._read(path)

    def _read(self, path: str) -> Iterator[Line]:
        decode = msgspec.json.Decoder(Line).decode
        skipped, found = None, False
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            for number, text in enumerate(iter(lambda: file.readline(MAX_LINE), ""), 1):
                self._characters += len(text)
                if number % _PROGRESS_LINES == 0:
                    self.progress(self._characters)
                try:
                    line = decode(text)
                except (msgspec.DecodeError, RecursionError) as error:
                    if text.strip():
                        _check_damaged(text, path, number)
                        skipped = skipped or Skipped(path, number, str(error))
                        skipped.lines += 1
                    continue
                if line.v != VERSION:
                    raise _other_version(line.v, path, number)
                found = True
                yield line
        if skipped:
            # A file with one cut-off event is a trace all the same: its writer died young.
            if not found and not (skipped.lines == 1 and text.startswith('{"v":')):
                raise TraceError(
                    f"{path} holds no trace events (line {skipped.first_line}: {skipped.reason}). "
                    "Give a file as TraceFile wrote it: uncompressed UTF-8, one event a line."
                )
            self.skipped.append(skipped)


def _check_damaged(text: str, path: str, number: int) -> None:
    """Refuse a line that is more than damaged: of another version, or from no trace at all."""
    if len(text) >= MAX_LINE:
        raise TraceError(
            f"{path}, line {number}, is longer than {MAX_LINE:,} characters. A trace has one event a line."
        )
    try:
        version = msgspec.json.decode(text, type=_Versioned).v
    except (msgspec.DecodeError, RecursionError):
        return
    if version != VERSION:
        raise _other_version(version, path, number)


def _other_version(version: int, path: str, number: int) -> TraceError:
    fix = "Upgrade degrade to read it." if version > VERSION else "No release wrote that version."
    return TraceError(
        f"{path}, line {number}, is in trace format {version}, and this release reads format {VERSION}. {fix}"
    )
