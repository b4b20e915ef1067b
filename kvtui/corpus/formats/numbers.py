"""A value of a sheet or a chart in its number format. Dates and times are written as ISO 8601 has them."""

import re
from contextlib import suppress
from decimal import Decimal
from functools import cache, lru_cache

from xlfmt import format_value

_BUILT_IN = {1: "0", 2: "0.00", 3: "#,##0", 4: "#,##0.00", 9: "0%", 10: "0.00%", 11: "0.00E+00", 12: "# ?/?"}
_BUILT_IN |= {13: "# ??/??", 22: "d h", 46: "[h]", 48: "##0.0E+0"} | dict.fromkeys((37, 38), "#,##0;(#,##0)")
_BUILT_IN |= dict.fromkeys((39, 40), "#,##0.00;(#,##0.00)") | dict.fromkeys(range(14, 18), "d")
_BUILT_IN |= dict.fromkeys((18, 19, 20, 21, 45, 47), "h")
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[(?![hms]+\])[^\]]*\]|am/pm|(?<=s)\.0+')
_LOCALE = re.compile(r"\[\$-[^\]]*\]")  # which xlfmt would take for a dollar sign
_LAST_DAY = 2_958_465


@lru_cache(maxsize=2**16)
def shown(stored: str, code: str | int, from_1904: bool) -> str:
    """`code` may be the number of a built-in format. Where a format cannot be applied, the bare number is right."""
    try:
        number, code = float(stored), _standard(code)
    except ValueError:  # an error, such as #N/A
        return stored
    bare = f"{Decimal(f'{number:.15g}'):f}"  # Excel's general format would round it to the cell's width
    loses_sign = number < 0 and re.search(r"\[[<>=]", code)
    if not code or loses_sign or ("yyyy" in code and not 1 <= number <= _LAST_DAY):
        return shown(stored, "h", from_1904) if ":" in code and 0 <= number < 1 else bare
    if ":mm:ss" in code and number < 0:
        return f"-{shown(str(-number), code, from_1904)}"
    with suppress(ArithmeticError, ValueError):
        code = re.sub("(?i)general", f'"{bare.lstrip("-") if ";" in code else bare}"', code)
        return str(format_value(number, code, from_1904)).removesuffix(" 00:00:00")
    return bare


def shown_text(text: str, code: str | int) -> str:
    text = re.sub("[\xad\u200b\ufeff]", "", text)  # hints for breaking lines, which show as nothing
    return str(format_value(text, code)) if isinstance(code, str) else text


@cache
def _standard(code: str | int) -> str:
    """With ISO's form for a date or a time. Empty for no format, and for digits beside letters without quotes."""
    code = _BUILT_IN.get(code, "") if isinstance(code, int) else _LOCALE.sub("", code)
    signs = _LITERAL.sub("", code.lower()).partition(";")[0]
    if code in ("@", "General") or (re.search("[#?0]", signs) and re.search("[ymdhs]|e(?![-+])", signs)):
        return ""
    has_time = "h" in signs or "s" in signs
    has_date = "y" in signs or "d" in signs or ("m" in signs and not has_time)
    return "[h]:mm:ss" if "[" in signs else " ".join(["yyyy-mm-dd"] * has_date + ["hh:mm:ss"] * has_time) or code
