"""Reads a wheel's binaries one at a time, through a scratch file. Archives inside it are not opened."""

from __future__ import annotations

import os
import shutil
import tempfile
import zipfile

from imgprobe.audit.survey import BAD_ARCHIVE, Library, Owner, Survey
from imgprobe.binaries import binary
from imgprobe.binaries.elf import ByteSource, Corrupt
from imgprobe.requirements import normal_name

# The largest wheels in use unpack to about 10 GiB, and their largest files to under 2.
LARGEST_MEMBER = 8 * 2**30
LARGEST_WHEEL = 64 * 2**30
_BAD = (Corrupt, *BAD_ARCHIVE)


def add(survey: Survey, path: str) -> None:
    name, _, rest = os.path.basename(path).partition("-")
    owner = Owner(normal_name(name), rest.partition("-")[0])
    survey.origins.setdefault(owner, path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
            if sum(member.file_size for member in members) > LARGEST_WHEEL:
                raise Corrupt(f"it unpacks to more than the limit of {LARGEST_WHEEL >> 30} GiB")
            for member in members:
                if not member.is_dir() and binary.may_be_binary(member.filename):
                    try:
                        if read := _read(archive, member):
                            survey.libraries.append(Library(f"{path}/{member.filename}", read, owner))
                    except _BAD as error:
                        survey.problems[f"{path}/{member.filename}"] = str(error)
    except _BAD as error:
        survey.problems[path] = str(error)


def _read(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> binary.Binary | None:
    if member.file_size > LARGEST_MEMBER:
        raise Corrupt(f"it is larger than the limit of {LARGEST_MEMBER >> 30} GiB")
    with archive.open(member) as packed:
        head = packed.read(8)
        if not binary.is_binary(head) and not binary.must_be_binary(member.filename):
            return None
        with tempfile.TemporaryFile() as scratch:
            scratch.write(head)
            shutil.copyfileobj(packed, scratch, 2**20)
            scratch.flush()
            return binary.parse(ByteSource.of_file(scratch.fileno()), linking=False)
