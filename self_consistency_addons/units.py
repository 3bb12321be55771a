"""Which words after a number leave its value alone, as "pears" does and "pm" does not."""

from __future__ import annotations

import re

from self_consistency import NUMBER, Reply, respell, stated_number
from self_consistency_addons.words import QUOTES

MEASURES = """
    mm cm m km in ft yd mi inch foot feet meter metre mile mg g kg lb oz gram pound ton ml mL l L liter litre
    s sec min h hr second minute hour day week month year mph kph dollar cent euro Euro yen USD EUR percent
    degree people children men women teeth fish sheep % ° $ € £ ¥
    個 円 人 本 枚 冊 匹 台 回 歳 日間 分間 秒 个 元 只 支 张 天 岁 米 개 원 명 마리 권
"""
# Plurals that are part of the number.
FRACTIONS = re.compile(r"halves|thirds|quarters|\w*(?:four|fif|six|seven|eigh|nin|ten|twelf|dred|sand)ths")


def is_unit(words: str) -> bool:
    """A measure or a plural in lower case, alone or in a phrase such as "square feet" or "miles per hour"."""
    words = re.sub(r"^\((.*)\)$", r"\1", words.strip())
    noun = re.sub(
        r"^(?:square|cubic|sq\.?) |(?:\^[23]|(?: ?per |/|(?:^| )an? )[a-z]+| ?each|です|입니다)$", "", words
    )
    is_plural = re.fullmatch("[a-z]{2,}[a-rtv-z]s", noun) and not FRACTIONS.fullmatch(noun)
    return not noun or noun in MEASURES.split() or bool(is_plural)


def quantity(text: str, question: str = "") -> str | None:
    """The number that a text is, if all the rest of it is a unit."""
    text = re.sub(r"^#+ ?|[.。]$", "", respell(text).strip(QUOTES))
    unsigned = re.sub(r"^(?:Rs\.? ?|[-+–$€£¥₹] ?){0,2}", "", text)
    if not (found := NUMBER.match(unsigned)):
        return None
    rest = unsigned[found.end() :]
    is_one_of_them = found[0] == "1" and re.search(rf"\b{re.escape(rest.strip(' ()'))}e?s\b", question)
    # A reply that shows a decimal point, since a column's decimal commas have been replaced by now.
    return stated_number(text, Reply("0.5", question)) if is_unit(rest) or is_one_of_them else None
