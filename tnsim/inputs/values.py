"""Single values, from text or from Python. Each function raises `InputError` with the remedy."""

import cmath
import difflib
import numbers
import re
import unicodedata
from collections.abc import Iterable
from typing import Any

from tnsim.errors import InputError

BYTE_UNITS = {"": 1, "b": 1} | {
    letter + suffix: (1000 if suffix == "b" else 1024) ** power
    for power, letter in enumerate("kmgt", 1)
    for suffix in ("", "b", "ib")  # a bare G is binary, as in Slurm
}


def shown(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def _refuse_raised(text: str) -> None:
    """Unicode's normal form would turn 10² into 102, and 1½ into 11/2."""
    if any(unicodedata.category(c) == "No" for c in text) and re.search(r"\d[^\x00-\x7f]", text):
        raise InputError(f"{shown(text)} has a raised or fractional digit. Write it out, as in 1e2 or 3/2")


def plain_name(value: Any) -> str:
    """A name without case or accents, and with `_` between its words."""
    if not isinstance(value, str):
        raise InputError(f"expected a name, got {shown(value)}")
    _refuse_raised(value)
    letters = [c for c in unicodedata.normalize("NFKD", value.casefold()) if not unicodedata.combining(c)]
    return re.sub(r"[\s_-]+", "_", "".join(letters).strip())


def suggestion(word: str, known: Iterable[str]) -> str:
    known = list(known)
    if "=" in word:
        return f"Write it as {word.replace('=', ': ', 1)}"
    folded = {name.casefold(): name for name in known}
    close = difflib.get_close_matches(word.casefold(), folded, n=1)
    return (f"Did you mean {folded[close[0]]}? " if close else "") + f"Choose from: {', '.join(known)}"


def one_of(value: Any, known: Iterable[str], what: str = "name") -> str:
    names = {plain_name(name): name for name in known}
    if plain_name(value) not in names:
        raise InputError(f"unknown {what} {shown(value)}. {suggestion(value, names.values())}")
    return names[plain_name(value)]


def number(value: Any) -> float | complex:
    """A finite number: a float unless it has an imaginary part. Text may be `1e-3`, `1/3`, `0.5+2j` or `2i`."""
    if isinstance(value, bool) or not isinstance(value, str | numbers.Number):
        raise InputError(f"expected a number, got {shown(value)}")
    _refuse_raised(value if isinstance(value, str) else "")
    try:
        if isinstance(value, str):
            text = unicodedata.normalize("NFKC", value).replace("−", "-").strip()
            text = re.sub(r"(?<=[\d.])i(?=\)?$)", "j", re.sub(r"\s*([+/-])\s*", r"\1", text))
            top, slash, bottom = text.partition("/")
            result = complex(top) / (float(bottom) if slash else 1) if re.search(r"\d", top) else cmath.nan
            if slash and result.real and result.imag and "(" not in top:  # 1+1j/2 could mean either of two
                result = cmath.nan
        else:
            result = complex(value)  # type: ignore[call-overload]
    except ValueError, ArithmeticError:
        result = cmath.nan
    if not cmath.isfinite(result):
        hint = (
            ". Write decimals with a point" if re.fullmatch(r"[-+\d.]+,\d+.*", str(value)) else ", such as 0.5 or 1e-3"
        )
        raise InputError(f"expected a finite number{hint}; got {shown(value) if value != '' else 'an empty value'}")
    return result if result.imag else result.real


def real_number(value: Any) -> float:
    result = number(value)
    if isinstance(result, complex):
        raise InputError(f"expected a real number, got {shown(value)}")
    return result


def integer(value: Any) -> int:
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, str) and re.fullmatch(r"[-+]?[0-9]{1,40}", value):
        return int(value)
    try:
        result = real_number(value)
    except InputError:
        result = 0.5
    if not result.is_integer():
        raise InputError(f"expected a whole number, got {shown(value) if value != '' else 'an empty value'}")
    return int(result)


def whole_number(value: Any, what: str) -> int:
    if integer(value) < 1:
        raise InputError(f"{what} must be 1 or more, got {shown(value)}")
    return integer(value)


def byte_count(value: Any) -> int:
    match = re.fullmatch(r"\s*([\d.]+(?:e\+?\d{1,2})?)\s*([a-z]*)\s*", str(value).lower())
    if not match or match[2] not in BYTE_UNITS:
        raise InputError(f"expected an amount of memory such as 8 GiB or 500 MB, got {shown(value)}")
    count = int(real_number(match[1]) * BYTE_UNITS[match[2]])
    if count < 1024:
        raise InputError(f"{shown(value)} is only {count} bytes of memory. Give a unit, as in 8 GiB")
    return count


def show_bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1000:
            return f"{count:.3g} {unit}"
        count /= 1024
    return f"{count:.3g} TiB"


def duration(value: Any) -> float:
    """Seconds, from a number of them, from `90 min` or `2h`, or from a clock time as Slurm writes it: [D-]HH:MM:SS."""
    text = str(value).strip().lower()
    if clock := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,6}):([0-5]?\d):([0-5]?\d)", text):
        seconds = float(sum(int(part or 0) * unit for part, unit in zip(clock.groups(), (86400, 3600, 60, 1))))
    elif plain := re.fullmatch(r"([\d.]+(?:e[-+]?\d+)?)\s*(s|sec|seconds?|m|min|minutes?|h|hours?|d|days?|)", text):
        seconds = real_number(plain[1]) * {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}[plain[2][:1]]
    else:
        raise InputError(
            f"expected a duration such as 12:00:00 (hours first), 90 min or 3600 (seconds), got {shown(value)}"
        )
    if seconds <= 0:
        raise InputError("a duration must be longer than 0")
    return seconds
