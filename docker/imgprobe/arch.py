"""The architecture set: what people type, read into one canonical value."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass

from imgprobe.errors import BadInput
from imgprobe.gpus import GPUS, Gpu
from imgprobe.suggestions import closest

_NAMES = {name.lower().replace(" ", ""): name for gpu in GPUS for name in gpu.names}
_BY_NAME = {key: gpu for key, name in _NAMES.items() for gpu in GPUS if name in gpu.names}
# A name such as RTX PRO 6000 is one word, whether its parts are joined by spaces, hyphens or nothing.
_SEVERAL_PARTS = re.compile("|".join(name.lower().replace(" ", r"[\s_-]*") for name in _NAMES.values() if " " in name))
_BY_CAPABILITY = {gpu.capability: gpu for gpu in GPUS}
_NUMBER = re.compile(r"(?:sm|compute)?[_-]?([0-9]{1,2})\.?([0-9])([af]?)")
_KNOWN = "Known: " + ", ".join(f"{gpu.arch} ({', '.join(gpu.names)})" for gpu in GPUS) + "."


@dataclass(frozen=True, order=True)
class Entry:
    """One entry of torch's list: a GPU, whether its code is architecture-specific, and whether PTX is kept."""

    gpu: Gpu
    specific: bool = False
    ptx: bool = False

    def __str__(self) -> str:
        name = f"{self.gpu.arch}a" if self.specific else self.gpu.arch
        return f"{name}+PTX" if self.ptx else name


@dataclass(frozen=True)
class ArchSet:
    entries: tuple[Entry, ...]

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(dict.fromkeys(entry.gpu for entry in self.entries))

    def __str__(self) -> str:
        return ",".join(map(str, self.entries))


def words(text: str) -> list[str]:
    """Split a list however it was typed or pasted, including from a TOML or JSON array."""
    text = re.sub(r"\s*\+\s*", "+", unicodedata.normalize("NFKC", text).lower())
    text = _SEVERAL_PARTS.sub(lambda name: re.sub(r"[\s_-]", "", name[0]), text)
    return [word for word in re.split(r"[\s,;\[\]\"'\ufeff\u200b\u2018\u2019\u201c\u201d]+", text) if word]


def system_named(word: str) -> str | None:
    """Return the GPU's name as NVIDIA spells it, if this one of `words` is a name and not a number."""
    return _NAMES.get(word.removesuffix("+ptx"))


def systems(text: str | None) -> tuple[str, ...]:
    """Return the GPUs that a list names. A number stands for the first GPU of its architecture."""
    named = {system_named(word) or _entry(word).gpu.names[0] for word in words(text or "")}
    return tuple(name for name in _NAMES.values() if name in named)


def parse(text: str | None) -> ArchSet:
    entries = {_entry(word) for word in words(text or "")}
    if not entries:
        raise BadInput("No target GPUs were named.", f"Name them, such as --arch 9.0,10.0,10.3. {_KNOWN}")
    # An entry with PTX contains all that the same entry without it does.
    return ArchSet(tuple(sorted(e for e in entries if e.ptx or Entry(e.gpu, e.specific, True) not in entries)))


def _entry(word: str) -> Entry:
    name = word.removesuffix("+ptx")
    ptx = name != word
    if name in _BY_NAME:
        return Entry(_BY_NAME[name], ptx=ptx)
    match = _NUMBER.fullmatch(name)
    gpu = _BY_CAPABILITY.get(int(match[1] + match[2])) if match else None
    if not match or not gpu:
        raise BadInput(f"Unknown architecture {word!r}.", f"{_suggestion(name)}{_KNOWN}")
    if match[3] == "f":
        raise BadInput(
            f"{word!r} names a family, which torch refuses in TORCH_CUDA_ARCH_LIST.",
            "Name each architecture instead, such as 10.0,10.3.",
        )
    if match[3] and not gpu.has_specific_code:
        raise BadInput(f"There is no {word!r}: the `a` variants begin at 9.0.", f"Use {gpu.arch}.")
    return Entry(gpu, specific=bool(match[3]), ptx=ptx)


def _suggestion(name: str) -> str:
    spellings = {**_NAMES, "ada": "8.9", "rubin": "10.7", "hopper": "9.0", "blackwell": "10.0,10.3"}
    if match := _NUMBER.fullmatch(name):
        # `10` is more likely 10.0 than 1.0.
        number = int(match[1] + match[2]) * (10 if int(match[1]) == 1 else 1)
        return f"Did you mean {min(GPUS, key=lambda gpu: abs(gpu.capability - number)).arch}? "
    spellings.update({form: form for gpu in GPUS for form in (gpu.arch, gpu.sm)})
    close = closest(name, spellings, cutoff=0.5)
    return f"Did you mean {spellings[close]}? " if close else ""
