"""Sizes in the decimal units that Docker shows."""


def readable(size: int, signed: bool = False) -> str:
    sign = "+" if signed else ""
    for unit, factor in (("GB", 10**9), ("MB", 10**6), ("kB", 10**3)):
        if abs(size) >= factor:
            return f"{size / factor:{sign}.1f} {unit}"
    return f"{size:{sign}} B"
