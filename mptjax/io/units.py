"""Units as people write them, and column names that carry one."""

import functools
import re
import unicodedata

from mptjax._core.errors import InputError

LENGTH = {"m": 1.0, "cm": 1e-2, "mm": 1e-3, "um": 1e-6, "in": 0.0254}
FIELD = {"T": 1.0, "mT": 1e-3, "uT": 1e-6, "nT": 1e-9, "pT": 1e-12, "G": 1e-4, "mG": 1e-7}
TIME = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "d": 86400.0}
VOLTAGE = {"V": 1.0, "mV": 1e-3, "uV": 1e-6}
MOMENT = {"Am2": 1.0, "mAm2": 1e-3, "J/T": 1.0, "emu": 1e-3}
COUNTS = "counts"

_OTHERS = dict.fromkeys((COUNTS, "Oe", "kOe", "A/m", "kA/m", "mA", "kG", "uG", "fT"), 1.0)
"""Units that a reading may come in, and that must not be taken for part of a name."""
_WORDS = {"tesla": "t", "gauss": "g", "gs": "g", "second": "s", "sec": "s", "metre": "m", "meter": "m"}
_WORDS |= {"count": COUNTS, "lsb": COUNTS, "inch": "in", "inche": "in", "volt": "v", "oersted": "oe"}
_WORDS |= {"minute": "min", "hour": "h", "hr": "h", "day": "d"}
_PREFIXES = {"milli": "m", "micro": "u", "nano": "n", "pico": "p", "centi": "c", "μ": "u"}
_BRACKETED = re.compile(r"(.*?)\s*[\[(]([^\[\]()]*)[\])]")
_SLASHED = re.compile(r"(.*?)\s*/\s*([^/]*)")
_SUFFIXED = re.compile(r"(.*\S)[_ ]+([^_ ]+)")
_MENTION = re.compile(r"(?<![^\W\d])(?:[mnpuµμ]T|mG|(?i:(?:milli|micro|nano|pico)?(?:tesla|gauss)))(?![^\W_])")
_MULTIPLE = re.compile(r"((?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)\s*(\D.*)")


@functools.lru_cache(1 << 14)
def _plain(unit: str) -> str:
    text = re.sub(r"[\s·*^_]", "", unicodedata.normalize("NFKC", unit)).casefold()
    for long, short in _PREFIXES.items():
        text = text.replace(long, short)
    return re.sub(f"({'|'.join(_WORDS)})s?$", lambda word: _WORDS[word[1]], text)


def same(unit: str, other: str) -> bool:
    return _plain(unit) == _plain(other)


def spelled(unit: str, known: dict[str, float]) -> str | None:
    """The key of `known` that `unit` spells, in any case, with µ or in words."""
    plain = _plain(unit)
    return next((name for name in known if name.casefold() == plain), None)


def factor(unit: str, known: dict[str, float], place: str) -> float:
    """The size of `unit` in SI."""
    name = spelled(unit, known)
    if name is None:
        raise InputError(f"{place}: unknown unit {unit!r}; expected one of {', '.join(known)}")
    return known[name]


def multiple(unit: str) -> tuple[float, str]:
    """`0.1 uT` as its number and its unit."""
    match = _MULTIPLE.fullmatch(unit.strip())
    return (float(match[1]), match[2]) if match and 0 < float(match[1]) < 1e30 else (1.0, unit)


def mentioned(text: str) -> set[str | None]:
    """The keys of `FIELD` that a free text names. A lone T or G could be anything."""
    return {spelled(word, FIELD) for word in _MENTION.findall(text[:10_000])}


def since(unit: str) -> tuple[str, str]:
    """`hours since 2024-03-01` as its unit and its date, which is empty for a plain unit."""
    step, *date = re.split(" since ", unit, maxsplit=1, flags=re.IGNORECASE)
    return step, "".join(date)


def kind(unit: str) -> str:
    """Whether `unit` is for a "time" or a "length". Any other is for the "field", and is refused there if unknown."""
    bare = multiple(since(unit)[0])[1]
    return "time" if spelled(bare, TIME) else "length" if spelled(bare, LENGTH) else "field"


@functools.lru_cache(1 << 14)
def split_unit(header: str) -> tuple[str, str | None]:
    """`s1_x [mT]`, `time (ms)`, `B/uT` or `t_ms` as a name and a unit."""
    if len(header := header.strip()) > 200:
        return header, None
    match, suffixed = _BRACKETED.fullmatch(header), _SUFFIXED.fullmatch(header)
    if match is None:
        match = _SLASHED.fullmatch(header)
        # A lone v or d is more often an axis or a sensor's letter than a unit.
        if suffixed and is_unit(suffixed[2]) and suffixed[2] not in "vdD" and not (match and is_unit(match[2])):
            return suffixed[1], suffixed[2]
    if match is None:
        return header, None
    unit, (name, suffix) = match[2].strip() or None, split_unit(match[1])
    return (name if unit and suffix and same(unit, suffix) else match[1]), unit


@functools.lru_cache(1 << 14)
def is_unit(text: str) -> bool:
    return spelled(text, FIELD | TIME | LENGTH | VOLTAGE | _OTHERS) is not None
