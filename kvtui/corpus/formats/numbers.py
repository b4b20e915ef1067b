"""A value of a sheet or a chart in its number format. Dates and times are written as ISO 8601 has them.

A format of another shape, such as a fraction or one with conditions, gives the bare number, which is never wrong.
"""

import re
from datetime import datetime, timedelta
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import cache, lru_cache

_BUILT_IN = {1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 22: "d h", 46: "[h]"}
_BUILT_IN |= dict.fromkeys((37, 38), "#,##0;(#,##0)") | dict.fromkeys((39, 40), "#,##0.00;(#,##0.00)")
_BUILT_IN |= dict.fromkeys((14, 15, 16, 17, 27, 28, 29, 30, 31, 36, 50, 51, 54, 57, 58), "d")
_BUILT_IN |= dict.fromkeys((18, 19, 20, 21, 32, 33, 45, 47), "h")
_TOKEN = re.compile(
    r"(?P<signs>%|(?:general|e[-+]|[#0?.,@/ymdhse]|\[[hms]+\]|\[[<>=].*?\])+)"
    r'|"(?P<quoted>[^"]*)"|\\(?P<escaped>.)|\[\$(?P<currency>[^\]-]*).*?\]|\[.*?\]|\*.|(?P<space>_.)|(?P<plain>.)',
    re.IGNORECASE,
)
_DIGITS = re.compile(r"(?=\.?[#0?])([#0?]*(?:,[#0?]+)*)(?:\.([#0?]*))?(,*)%?")  # a last comma divides by 1,000
_MOMENT = re.compile(r"[^#0?]*[ymdhs][^#0?]*(\.0+)?")
_SCIENTIFIC = re.compile(r"0\.?(?P<decimals>0*)e\+(?P<exponent>0+)")
_LAST_DAY = 2_958_465  # 9999-12-31
Section = list[str]  # literal text and runs of signs in turn: ["$", "#,##0.00", " a day"]


@lru_cache(maxsize=2**16)
def shown(stored: str, code: str | int, from_1904: bool) -> str:
    """`code` may be the number of a built-in format."""
    try:
        value = float(stored)
        rounded = f"{value:.15g}"  # Excel keeps 15 digits
        section, signs = _section(code, (value > 0) - (value < 0))
        if _MOMENT.fullmatch(signs):
            return _moment(value, signs, from_1904)
        digits = _digits(abs(Decimal(rounded)), signs)
        return f"{Decimal(rounded):f}" if digits is None else _filled(section, digits)
    except (ValueError, ArithmeticError):  # an error, such as #N/A
        return stored


def shown_text(text: str, code: str | int) -> str:
    text = re.sub("[\xad\u200b\ufeff]", "", text)  # hints for breaking lines, which show as nothing
    *others, last = _sections(code)
    if "@" not in last[1::2] and len(others) < 3:
        return text
    return "".join(text if index % 2 else piece for index, piece in enumerate(last))


@cache
def _sections(code: str | int) -> list[Section]:
    """For positive numbers, negative ones, zero and text."""
    sections = [[""]]
    for token in _TOKEN.finditer((_BUILT_IN.get(code) if isinstance(code, int) else code) or "General"):
        if token[0] == ";":
            sections.append([""])
        elif token["signs"]:
            sections[-1] += [token["signs"].lower(), ""]
        elif token.lastgroup:
            sections[-1][-1] += " " if token["space"] else token[token.lastgroup]
    return sections


@cache
def _section(code: str | int, sign: int) -> tuple[Section, str]:
    """The one for numbers of this sign, and all of its signs."""
    sections = [each for each in _sections(code) if "@" not in each[1::2]]
    if not sections or any(run.startswith(("[<", "[>", "[=")) for each in sections for run in each[1::2]):
        sections = _sections("General")
    first, index = sections[0], {1: 0, -1: 1, 0: 2}[sign]
    own = sections[index] if index < len(sections) and not _MOMENT.fullmatch("".join(first[1::2])) else first
    runs, signs = [run for run in own[1::2] if run != "%"], "".join(own[1::2])
    if runs[1:] and not _MOMENT.fullmatch(signs) and not all(re.fullmatch(r"[#0?]+(\.0+)?", run) for run in runs):
        return _section("General", sign)  # text among anything but digits, as in 0 kr.
    # A negative number's own section may tell it by nothing but a colour.
    says_sign = len(own) == 1 or set("".join(own[::2])) - set("".join(first[::2])) - {" "}
    return ["-" * (sign < 0 and not says_sign) + own[0], *own[1:]], signs


def _moment(days: float, signs: str, from_1904: bool) -> str:
    has_time = "h" in signs or "s" in signs
    has_date = "y" in signs or "d" in signs or not has_time
    seconds = round(abs(days) * 86_400)
    if re.search(r"\[[hms]", signs) or (days < 0 and not has_date):
        return f"{'-' * (days < 0)}{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"
    if not (0 if has_time or from_1904 else 1) <= days < _LAST_DAY + 1:
        return shown(str(days), "General", from_1904)
    # Excel counts a 29 February 1900.
    start = datetime(1904, 1, 1) if from_1904 else datetime(1899, 12, 31 if days < 60 else 30)
    day, time = str(start + timedelta(seconds=seconds)).split()
    if not has_date or (days < 1 and has_time):
        return time
    return f"{day} {time}" if has_time and time != "00:00:00" else day


def _digits(number: Decimal, signs: str) -> str | None:
    """None for a shape that is not known."""
    if signs in ("general", ""):
        return f"{number:f}"  # Excel would round it to the cell's width
    with localcontext(rounding=ROUND_HALF_UP):
        if found := _SCIENTIFIC.fullmatch(signs):
            mantissa, exponent = f"{number:.{len(found['decimals'])}E}".split("E")
            return f"{mantissa}E{int(exponent) if number else 0:+0{len(found['exponent']) + 1}}"
        if not (found := _DIGITS.fullmatch(signs)):
            return None
        places, decimals, thousands = found.groups("")
        number = number.scaleb(2 * signs.count("%") - 3 * len(thousands))
        whole, _, fraction = format(number, f"{',' * (',' in places)}.{len(decimals)}f").partition(".")
    whole, fraction = whole.lstrip("0").zfill(places.count("0")), fraction.rstrip("0").ljust(decimals.count("0"), "0")
    return f"{whole}.{fraction}" if fraction else whole


def _filled(section: Section, digits: str) -> str:
    """The digits fill the runs from the right, as in 000-00-0000, and the first run takes all that are left."""
    pieces = section.copy()
    for index in range(len(section) - 2, 0, -2):
        if section[index] != "%":
            cut = -len(section[index]) * (index > 1)
            digits, pieces[index] = digits[:cut], digits[cut:]
    return "".join(pieces)
