"""An export from a registry merges the layers itself, as an overlay file system would."""

import gzip
import io
import tarfile

import pytest
import zstandard

from imgtool.publish.sources import MergedLayers


def layer(files):
    """A name that ends in / is a folder, `-> x` is a symbolic link, and `= x` a hard link."""
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            mark, _, target = text.partition(" ")
            if name.endswith("/"):
                member.type = tarfile.DIRTYPE
            elif target:
                member.type, member.linkname = {"->": tarfile.SYMTYPE, "=": tarfile.LNKTYPE}[mark], target
            else:
                member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


@pytest.mark.parametrize("compress", [bytes, gzip.compress, zstandard.compress])
@pytest.mark.parametrize(
    ("lower", "upper", "expected"),
    [
        ({"./a": "old", "b": "kept"}, {"/a": "new"}, {"a": "new", "b": "kept"}),
        ({"d/": "", "d/a": "x", "e": "x", "f": "kept"}, {".wh.d": "", ".wh.e": ""}, {"f": "kept"}),
        ({"d/": "", "d/a": "x"}, {"d/": "", "d/.wh..wh..opq": "", "d/b": "new"}, {"d": "/", "d/b": "new"}),
        ({"d/": "", "d/a": "x"}, {".wh.d": "", "d/b": "new"}, {"d/b": "new"}),
        ({"d/": "", "d/a": "x"}, {"d": "-> e"}, {"d": "-> e"}),
        ({"d": "-> e"}, {"d/a": "new"}, {"d/a": "new"}),
        ({"a": "old", "b": "= a", "c": "= ./a"}, {"a": "new"}, {"a": "new", "b": "old", "c": "old"}),
        ({"a": "old", "b": "= a"}, {".wh.a": ""}, {"b": "old"}),
        ({"a": "old"}, {"b": "= a"}, {"a": "old", "b": "old"}),
        ({"./" + "long" * 40: "old"}, {}, {"long" * 40: "old"}),
    ],
)
def test_an_upper_layer_replaces_removes_and_hides(compress, lower, upper, expected):
    merged, found = MergedLayers(), {}
    for members in (*(merged.below(io.BytesIO(compress(layer(x)))) for x in (upper, lower)), merged.last_links()):
        for member, content in members:
            assert member.name not in found
            if member.islnk():
                found[member.name] = found[member.linkname]
            else:
                found[member.name] = content.read().decode() if content else f"-> {member.linkname}"
            if member.isdir():
                found[member.name] = "/"
    assert found == expected
