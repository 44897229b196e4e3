"""The changes to a dictionary, in a form that another rank can apply to its own.

Each change has the checksum of the entry that it replaces. So a rank takes over the changes to those
entries that it had in common with their maker, and keeps the entries that are its own.
"""

from __future__ import annotations

import zlib
from typing import Any

from regroup.torch import _codec

Entries = dict[Any, Any]


def changes_between(before: Entries, now: Entries, levels: int) -> Entries:
    """Dictionaries within dictionaries are compared entry by entry, down to that many levels."""
    changes: Entries = {}
    for key in before | now:
        if levels > 1 and all(isinstance(each.get(key), dict) for each in (before, now)):
            if inner := changes_between(before[key], now[key], levels - 1):
                changes[key] = inner
        elif (old := _encoded(before, key)) != (new := _encoded(now, key)):
            changes[key] = [zlib.crc32(old), new]
    return changes


def apply_changes(entries: Entries, changes: Entries) -> None:
    for key, change in changes.items():
        if isinstance(change, dict):
            if isinstance(entries.get(key), dict):
                apply_changes(entries[key], change)
        elif change[0] == zlib.crc32(_encoded(entries, key)):
            if change[1]:
                entries[key] = _codec.decode(change[1])
            else:
                del entries[key]


def _encoded(entries: Entries, key: object) -> bytes:
    return _codec.encode(entries[key]) if key in entries else b""
