"""Tells imgtool's records in an engine's build cache from everyone else's, by the steps that made them."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import docker

Record = Mapping[str, Any]

_OWN = re.compile(
    r"from exec /bin/sh -c (/tools/(apt-install|online) |(online )?/opt/imgtool/python /tools/)"
    r"|/tools/build_wheel\.py |readlink /opt/imgtool/python|compileall -q /opt/imgtool/lib|'/\.imgtool'"
    r'| /imgtool-layer/ /|id "/?imgtool-(ccache|uv)"'
)
# Anyone's Dockerfile may have these, so they count only where they build on a record of imgtool's, or it on them.
_PLAIN = re.compile(
    r"\] (LINK )?(COPY (--link )?(--from=(native-uv|uv|source-)\S* |root/ |project/ |sources/|tools/)|WORKDIR )"
    r"|from exec /bin/sh -c (online |unpack /archive/|cd /src && /tools/|ln -s .* /builder$)"
)


def own(records: Sequence[Record]) -> list[Record]:
    ids = {each["ID"] for each in records if _OWN.search(each["Description"])}
    plain = {each["ID"] for each in records if _PLAIN.search(each["Description"])}
    # Engines before 28 have a space in this key.
    links = [(x["ID"], parent) for x in records for parent in x.get("Parents") or x.get(" Parents") or ()]
    while more := {a for link in links for a, b in (link, link[::-1]) if b in ids and a in plain} - ids:
        ids |= more
    return [each for each in records if each["ID"] in ids and not each["InUse"]]


def remove(api: docker.APIClient, ids: Collection[str]) -> int:
    """Returns the bytes freed. A record that another still builds on stays."""
    if not ids:
        return 0
    # The engine takes one id, and reads it as a pattern.
    filters: Any = {"id": f"^({'|'.join(ids)})$"}
    return int(api.prune_builds(filters=filters, all=True)["SpaceReclaimed"])
