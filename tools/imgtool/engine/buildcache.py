"""Tells imgtool's records in an engine's build cache from everyone else's, by the steps that made them."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from imgtool.engine import compatibility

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
    links = [(x["ID"], parent) for x in records for parent in compatibility.cache_record_parents(x)]
    while more := {a for link in links for a, b in (link, link[::-1]) if b in ids and a in plain} - ids:
        ids |= more
    return [each for each in records if each["ID"] in ids and not each["InUse"]]
