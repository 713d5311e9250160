"""Tells imgtool's records in Docker's build cache from everyone else's."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from imgtool.engine import compatibility

Record = Mapping[str, Any]

# BuildKit describes a record by its step's text, so each RUN step of the templates ends with this shell comment.
MARKER = "# imgtool-step"
# Podman's cache is an image for each step, and those that imgtool's builds made have this label.
PODMAN_LABEL = "imgtool.build-cache"
# Other steps cannot have a comment. They are marked by a folder or a cache mount that is named after imgtool.
_MARKED = re.compile(
    MARKER + r"|/imgtool-layer/ /|'/\.imgtool'|localhost/imgtool-layers:" + r'|id "/?imgtool-(ccache|uv|turn-\d+)"'
)
# Anyone's Dockerfile may have these, so they count only where they build on a record of imgtool's, or it on them.
_PLAIN = re.compile(
    r"\] (LINK )?(COPY (--link )?(--from=(native-uv|uv|source-|build-steps|project-uv)\S* "
    r"|root/ |project/ |declarations/ |package-files/|sources/|tools/)|WORKDIR )"
    r"|from exec /bin/sh -c (online |unpack /archive/|cd /src && /tools/|ln -s .* /builder$)"
)


def own(records: Sequence[Record]) -> list[Record]:
    """Return imgtool's records that are not in use."""
    ids, plain = set(), set()
    for record in records:
        description = record["Description"]
        if _MARKED.search(description):
            ids.add(record["ID"])
        elif _PLAIN.search(description):
            plain.add(record["ID"])

    neighbours = defaultdict(set)
    for record in records:
        for parent in compatibility.cache_record_parents(record):
            neighbours[record["ID"]].add(parent)
            neighbours[parent].add(record["ID"])
    pending = list(ids)
    while pending:
        reached = (neighbours[pending.pop()] & plain) - ids
        ids |= reached
        pending += reached
    return [record for record in records if record["ID"] in ids and not record["InUse"]]
