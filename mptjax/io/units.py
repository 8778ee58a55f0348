"""Units as people write them, and column names that carry one."""

import functools
import re
import unicodedata

from mptjax._core.errors import InputError

LENGTH = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "in": 0.0254}
FIELD = {"T": 1.0, "mT": 1e-3, "uT": 1e-6, "nT": 1e-9, "G": 1e-4, "mG": 1e-7}
TIME = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0}
COUNTS = "counts"

_WORDS = {"tesla": "t", "gauss": "g", "gs": "g", "second": "s", "sec": "s", "metre": "m", "meter": "m"}
_WORDS |= {"count": COUNTS, "lsb": COUNTS, "inch": "in"}
_PREFIXES = {"milli": "m", "micro": "u", "nano": "n", "centi": "c", "μ": "u"}
_BRACKETED = re.compile(r"(.*?)\s*(?:[\[(]([^\[\]()]*)[\])]|/([^/]*))\s*")
_SUFFIXED = re.compile(r"(.*\S)[_ ]+([^_ ]+)")


@functools.lru_cache(1 << 14)
def _plain(unit: str) -> str:
    text = unicodedata.normalize("NFKC", unit).strip().casefold()
    for long, short in _PREFIXES.items():
        text = text.replace(long, short)
    return re.sub(f"({'|'.join(_WORDS)})s?$", lambda word: _WORDS[word[1]], text)


def spelled(unit: str, known: dict[str, float]) -> str | None:
    """The key of `known` that `unit` spells, in any case, with µ or in words."""
    return {name.casefold(): name for name in known}.get(_plain(unit))


def factor(unit: str, known: dict[str, float], place: str) -> float:
    """The size of `unit` in SI."""
    name = spelled(unit, known)
    if name is None:
        raise InputError(f"{place}: unknown unit {unit!r}; expected one of {', '.join(known)}")
    return known[name]


@functools.lru_cache(1 << 14)
def split_unit(header: str) -> tuple[str, str | None]:
    """`s1_x [mT]`, `time (ms)`, `B/uT` or `t_ms` as a name and a unit."""
    if len(header) > 200:
        return header, None
    if match := _BRACKETED.fullmatch(header.strip()):
        unit, (name, suffix) = (match[2] or match[3] or "").strip() or None, split_unit(match[1])
        return (name if unit and suffix and _plain(unit) == _plain(suffix) else match[1]), unit
    if (match := _SUFFIXED.fullmatch(header.strip())) and is_unit(match[2]):
        return match[1], match[2]
    return header.strip(), None


def is_unit(text: str) -> bool:
    return spelled(text, FIELD | TIME | LENGTH | {COUNTS: 1.0}) is not None


def in_units(value: float, unit: str) -> str:
    """Three digits, with the prefix that suits: 0.000305 m is "0.305 mm"."""
    size, prefix = next(
        (pair for pair in ((1.0, ""), (1e-3, "m"), (1e-6, "µ")) if abs(value) >= pair[0] / 10), (1e-9, "n")
    )
    return f"{value / size:.3g} {prefix}{unit}"
