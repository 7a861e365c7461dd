"""Separates a value from its unit, and decides whether two units agree."""

import re

from megarl.rewards.math.notation import TEXT, compact_text

Unit = frozenset[tuple[str, int]]  # Names with their powers. It is empty for a value without a unit.

NO_UNIT: Unit = frozenset()
PERCENT: Unit = frozenset({("percent", 1)})

# Each measure is listed by its name and then its other spellings. A final s may be added to any of them.
_MEASURES = """
    meter metre m, centimeter centimetre cm, millimeter millimetre mm, kilometer kilometre km, nanometer nanometre nm,
    micrometer micrometre micron μm, decimeter decimetre dm, inch inches in, foot feet ft, yard yd, mile mi, unit,
    gram g gm, kilogram kg kilo, milligram mg, pound lb £, ounce oz, ton tonne t, acre, hectare ha,
    liter litre l L, milliliter millilitre ml mL, gallon gal, quart qt, pint, cup,
    second sec s, millisecond ms, minute min, hour hr h, day d, week wk, month, year yr, am AM, pm PM,
    degree deg °, radian rad, percent pct percentage %, dollar USD $, cent ¢, euro EUR €, yen ¥, rupee ₹,
    newton N, joule J, kilojoule kJ, watt W, kilowatt kW, volt V, ampere amp A, ohm Ω, kelvin K, pascal Pa, kPa, atm,
    hertz Hz, kHz, MHz, GHz, eV, keV, MeV, GeV, kWh, mole mol, molar M, tesla T, calorie cal, kcal, erg, henry H, amu u
"""
_NAMES = {spelling: entry.split()[0] for entry in _MEASURES.split(",") for spelling in entry.split()}
_COMPOUNDS = {"mph": ("mile", "hour"), "kph": ("kilometer", "hour"), "kmph": ("kilometer", "hour")}
_SCALES = {"C": "celsius", "F": "fahrenheit"}
_CURRENCIES = {"dollar", "cent", "euro", "yen", "rupee"}
_POWER_BEFORE = {"square": 2, "sq": 2, "cubic": 3, "cu": 3}
_POWER_AFTER = {"squared": 2, "cubed": 3}
_SIZES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
# Text with one of these words is not a unit: it holds another number, changes the magnitude, or hedges.
_OTHER_WORDS = """
    zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen
    eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety quadrillion lakh crore mn bn mln
    half halve third quarter fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth fourteenth
    fifteenth sixteenth seventeenth eighteenth nineteenth twentieth hundredth thousandth millionth billionth mille grand
    twice double doubled triple tripled halved factorial plus minus negative divided multiplied root power
    or not maybe perhaps possibly probably unless except otherwise least most wrong incorrect
"""
_NO_UNIT_WORDS = {*_SIZES, *_OTHER_WORDS.split()}
_NO_FIRST_WORDS = {"is", "are", "above", "below", "over"}  # They may follow a unit: "5 apples are left".
# Things that are counted, although their names hold one of the words above.
_COUNTED_THINGS = re.compile(r"\\text\{(?:quarters|roots|\w+\}[- ]\\text\{grade(?:rs?)?)\}(?! \\text\{of\})")
_NO_UNIT_CHARACTERS = re.compile("[零一二两三四五六七八九十百万亿或]|千(?![米克瓦])")
# Without \text, any other symbol of one or two letters is a product: `2 mg` may be twice m times g.
_BARE_SYMBOLS = {"cm", "mm", "km", "nm", "kg", "in", "ft", "yd", "mi", "lb", "oz", "ml", "hr", "Hz", "eV", "sq", "cu"}
_LIKELY_PRODUCTS = {"nm", "in", "mi", "hr", "eV", "cu", "sq", "am", "mgs", "gms"}  # Units only after a space.
_TIMES_OF_DAY = {"am", "pm", "AM", "PM"}
_SHORT_WORDS = {"or", "no", "and"}

_CURRENCY_SIGN = re.compile(r"(?P<sign>[-+]?) ?(?P<currency>\\\$|[€£¥₹]) ?")
_BASE = re.compile(r"(?P<digits>\(?\d[\dA-F.]*\)?)_\{(?P<base>\d+)\}")
_ORDINAL = re.compile(r"(?<=\d)(?:\^\{)?(?:\\text\{)?(?:st|nd|rd|th)\}*$")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc)")
_LETTERS = re.compile(
    r"\\(?:begin|end|text|operatorname)\{[^{}]*\}|\\[A-Za-z]+|(?P<letters>[A-Za-z]+|[\u4e00-\u9fff]+)"
)
_UNIT_START = re.compile(r"(?:\\mu ?|\\frac\{|[-(/] ?(?=\\text\{\w\w)|[(/] ?)?\\text\{|[°%¢€£]|\\\$")
_UNIT_TOKEN = re.compile(
    r"""(?P<micro>\\mu\ ?)?\\text\{(?P<word>[^{}]+)\}
      | (?P<sign>[°%¢€£]|\\\$|\\Omega)
      | \^\{(?P<power>-?\d)\}
      | (?P<per>/|\}\{)
      | \\frac\{|\\cdot|[-.'(){}\ ]""",
    re.VERBOSE,
)


def mark_words(latex: str) -> str:
    r"""Wrap bare words in `\text`, as in `5 cm` or `72 clips`. Other letters stay variables."""
    marked, position = "", 0
    for match in _LETTERS.finditer(latex):
        marked += latex[position : match.start()]
        position = match.end()
        is_word = match["letters"] and _is_word(match[0], marked[-40:], latex[position:])
        marked += f"\\text{{{match[0]}}}" if is_word else match[0]
    return marked + latex[position:]


def split_unit(latex: str) -> tuple[str, Unit]:
    """Return a value's number or formula, and its unit. A word such as "million" is multiplied into the former."""
    if match := _BASE.fullmatch(latex):
        return match["digits"].strip("()"), frozenset({("base", int(match["base"]))})
    currency = ""
    if match := _CURRENCY_SIGN.match(latex):
        latex, currency = match["sign"] + latex[match.end() :], match["currency"]
    latex = _ORDINAL.sub("", latex)
    for start in _UNIT_START.finditer(latex):
        head, tail = latex[: start.start()].strip(), latex[start.start() :]
        if not _is_complete(head) or _UNIT_TOKEN.sub("", tail):
            continue
        if tail.startswith("°") and _TRIGONOMETRY.search(head):
            break  # The degrees belong to the angle.
        while (word := TEXT.match(tail)) and (size := _SIZES.get(word[1].lower().removesuffix("s"))):
            head, tail = f"({head})\\cdot {size}", tail[word.end() :].strip()
        unit = _read_unit(tail + currency)
        if unit is None or (head.isalpha() and not any(name in _NAMES for name, _ in unit)):  # As in "n even".
            return latex, NO_UNIT
        return head, unit
    return latex, _read_unit(currency) or NO_UNIT


def units_agree(first: Unit, second: Unit) -> bool:
    """Return whether the units may be the same. A missing one agrees with any, and "red apples" with "apples"."""
    if not first or not second:
        return True
    smaller, larger = sorted((first, second), key=len)
    return smaller <= larger and not any(name in _NAMES for name, _ in larger - smaller)


def _is_word(letters: str, before: str, after: str) -> bool:
    """Guess from their surroundings whether bare letters are a word rather than a product of variables."""
    if letters in _SHORT_WORDS or not letters.isascii():
        return True
    if letters == "ml" and after.startswith("^"):
        return False  # A moment of inertia.
    starts_item = before.endswith((r"\text{or} ", r"\text{and} "))
    if re.search(r"\\text\{[^{}]+\}[ /]$|° ?$", before) and not starts_item:
        return True
    follows_number = re.search(r"[\d}] $|\\pi $" if letters in _LIKELY_PRODUCTS else r"[\d}] ?$|\\pi $", before)
    if follows_number and not starts_item:
        is_measure = _measure(letters) is not None or letters in _COMPOUNDS or letters in _POWER_BEFORE
        if is_measure and (len(letters) > 2 or letters in _BARE_SYMBOLS | _TIMES_OF_DAY or re.match(r"/s\b", after)):
            return True
    if before[-1:].isdigit() and len(letters) < 4:
        return False
    # Variables are multiplied in the order of the alphabet, and seldom hold a vowel.
    is_product = len(letters) < 5 and list(letters.lower()) == sorted(letters.lower()) and not letters.endswith("s")
    has_vowel = re.search("[aeiou]" if len(letters) < 4 else "[aeiouy]", letters.lower()) is not None
    return len(letters) > 2 and letters[1:].islower() and has_vowel and not is_product


def _is_complete(head: str) -> bool:
    """Return whether the text could be a value by itself: it is more than words, and awaits no operand."""
    is_open = head.count("{") > head.count("}") or head.count("(") > head.count(")")
    return not is_open and bool(TEXT.sub("", head).strip(" .-'")) and not head.endswith(("+", "-", "/", r"\cdot"))


def _measure(word: str) -> str | None:
    """Return the name of the measure that the word spells. Case matters in symbols, as in mW and MW."""
    spellings = [word, word.lower(), word.lower().removesuffix("s")] if len(word) > 2 else [word]
    return next((_NAMES[spelling] for spelling in spellings if spelling in _NAMES), None)


def _read_unit(tail: str) -> Unit | None:
    """Parse the text after a value as a unit, or return None if it is not one."""
    factors: list[tuple[str, int]] = []
    sign, power = 1, 1
    tail = tail.replace(r"\text{per} \text{cent}", "%")
    tail = _COUNTED_THINGS.sub(lambda thing: f"\\text{{counted {compact_text(thing[0])}}}", tail)
    for token in _UNIT_TOKEN.finditer(tail):
        word = token["word"] or (token["sign"] or "").replace(r"\Omega", "Ω").lstrip("\\")
        word = f"μ{word}" if token["micro"] else word
        if token["per"] or word == "per":
            sign = -1
        elif token["power"] or word in _POWER_AFTER:
            if not factors:
                return None
            name, old_power = factors.pop()
            factors.append((name, old_power * int(token["power"] or _POWER_AFTER[word])))
        elif word in _POWER_BEFORE:
            power = _POWER_BEFORE[word]
        elif word in _COMPOUNDS:
            factors += zip(_COMPOUNDS[word], (1, -1), strict=True)
        elif word:
            name = _measure(word) or _SCALES.get(word) or _singular(word)
            is_first = factors in ([], [("time", 1)])  # "5 times x" is 5x.
            is_variable = len(name) == 1 and name.isascii() and "'" not in tail
            if is_first and (is_variable or name in _NO_FIRST_WORDS):
                return None
            if name in _NO_UNIT_WORDS or _NO_UNIT_CHARACTERS.search(name):
                return None
            factors.append((name, 1 if word in "$€£" else sign * power))
            power = 1
    if power != 1:
        factors.append(("unit", power))
    names = {name for name, _ in factors}
    if names & _CURRENCIES and names & {"kelvin", "molar", "meter"} and all(power == 1 for _, power in factors):
        return None  # $5K and $5M are sizes.
    if names & _CURRENCIES:  # A price is the same with "per hour" and without, but a loss is no profit.
        factors = [
            (name, power) for name, power in factors if name in _CURRENCIES or (power > 0 and name not in _NAMES)
        ]
    return frozenset(factors)


def _singular(word: str) -> str:
    if len(word) < 3:
        return word
    return re.sub(r"(?<=[sxh])es$|(?<![su])s$", "", re.sub("ies$", "y", word.lower()))
