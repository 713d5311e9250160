"""A folder of compiled wheels, with a list of what each was compiled from."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pydantic

from imgprobe import files
from imgprobe.audit.survey import BUILT_MARKER
from imgprobe.errors import BadInput, MachineLacks
from imgtool import store
from imgtool.context import Item
from imgtool.layers import digests

LISTING = "imgtool-wheels.json"


class ListedWheel(pydantic.BaseModel):
    package: str
    file: str = pydantic.Field(pattern=r"^([0-9a-f]{12}/)?[\w.+!-]+\.whl$")
    sha256: str
    inputs: dict[str, str]
    cuda_sources: bool


class Listing(pydantic.BaseModel):
    """This is a stored format."""

    format: Literal[1] = 1
    wheels: list[ListedWheel] = []


@dataclass(frozen=True)
class WheelFolder:
    path: Path
    wheels: Sequence[ListedWheel]

    def matching(self, package: str, inputs: Mapping[str, str]) -> ListedWheel | None:
        return next((each for each in self.wheels if (each.package, each.inputs) == (package, inputs)), None)

    def usable(self, package: str, inputs: Mapping[str, str]) -> ListedWheel | None:
        """Two bases whose content is unknown are not known to be the same."""
        return self.matching(package, inputs) if digests.BASE_CONTENT in inputs else None

    def mismatch(self, package: str, inputs: Mapping[str, str]) -> list[str]:
        """Return why the package's nearest wheel cannot be used."""
        listed = [each.inputs for each in self.wheels if each.package == package]
        if listed and digests.BASE_CONTENT not in inputs:
            return ["neither Docker nor a registry could identify the base"]
        complete = [each for each in listed if digests.BASE_CONTENT in each]
        if listed and not complete:
            return [f"{LISTING} does not say all that it was compiled from, so run `imgtool wheels` again"]
        return min((digests.differences(each, inputs) for each in complete), key=len, default=[])

    def context_files(self, wheel: ListedWheel) -> Iterator[tuple[str, Item]]:
        """Yield what the compile would have made."""
        path = self.path / wheel.file
        if store.file_digest(path) != wheel.sha256:
            raise BadInput(f"{path} is missing, or is not the file that was exported.", "Run `imgtool wheels` again.")
        yield path.name, path.resolve()
        yield BUILT_MARKER, (json.dumps({"cuda_sources": wheel.cuda_sources}).encode(), False)


def read(folder: Path) -> WheelFolder:
    remedy = "Make the folder with `imgtool wheels -o DIR`."
    try:
        return WheelFolder(folder, Listing.model_validate_json((folder / LISTING).read_text("utf-8-sig")).wheels)
    except OSError as error:
        raise BadInput(f"{folder / LISTING} cannot be read: {error.strerror}.", remedy) from None
    except ValueError:
        raise BadInput(f"{folder / LISTING} is damaged, or is from a later imgtool.", f"Remove it. {remedy}") from None


def read_or_empty(folder: Path) -> WheelFolder:
    return read(folder) if (folder / LISTING).exists() else WheelFolder(folder, ())


def add(folder: Path, package: str, inputs: Mapping[str, str], built: Path) -> Path:
    """Add the wheel that a compile left in `built`. No other file is replaced."""
    known = read_or_empty(folder)
    (wheel,) = built.glob("*.whl")
    same = known.matching(package, inputs)
    name = same.file if same else wheel.name
    if not same and (folder / name).exists():
        # A wheel's name does not show its torch or its targets.
        name = f"{store.digest(dict(inputs))[:12]}/{wheel.name}"
    try:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MachineLacks(f"{folder} cannot be written to: {error.strerror}.", "Give -o a writable folder.") from error
    with files.replacing(folder / name) as unfinished:
        shutil.copyfile(wheel, unfinished)
    has_cuda = json.loads((built / BUILT_MARKER).read_bytes())["cuda_sources"]
    entry = ListedWheel(
        package=package, file=name, sha256=store.file_digest(wheel), inputs=dict(inputs), cuda_sources=has_cuda
    )
    listing = Listing(wheels=[*(each for each in known.wheels if each is not same), entry])
    files.write(folder / LISTING, listing.model_dump_json(indent=2) + "\n")
    return folder / name
