"""Tells apart the rows of different methods or systems, whose scores must not be read as one."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple


class Origin(NamedTuple):
    """Where a scored summary came from."""

    file: str
    document: str
    settings: Mapping[str, Any]  # a result's; a plain row has none


def groups_of(origins: Mapping[int, Origin]) -> dict[str, list[int]]:
    """The numbers of the rows in each group, under a label that says how it differs from the others.

    Rows go by their settings. Where files with the same settings share most of their documents, they go by file too.
    """
    alike: dict[str, list[int]] = defaultdict(list)
    for number, origin in origins.items():
        alike[json.dumps(origin.settings, sort_keys=True)].append(number)
    every = [origins[numbers[0]].settings for numbers in alike.values()]
    names = dict.fromkeys(name for settings in every for name in settings)
    differing = [name for name in names if any(each.get(name) != every[0].get(name) for each in every)]
    if len({each.get("method") for each in every if each}) == len(every):
        differing = [name for name in differing if name == "method"]  # the rest mostly follows from it
    groups: dict[str, list[int]] = defaultdict(list)
    for settings, numbers in zip(every, alike.values(), strict=True):
        said = [f"{name} {settings[name]}" for name in differing if settings.get(name) is not None]
        by_file = _share_documents([origins[number] for number in numbers])
        for number in numbers:
            groups[", ".join(said + [origins[number].file] * by_file) or "other rows"].append(number)
    return groups


def _share_documents(origins: Sequence[Origin]) -> bool:
    """Parts of one corpus share none, but for the odd duplicate."""
    documents: dict[str, set[str]] = defaultdict(set)
    for origin in origins:
        documents[origin.file].add(origin.document)
    sizes = [len(each) for each in documents.values()]
    return 2 * (sum(sizes) - len({origin.document for origin in origins})) > min(sizes)
