"""Each entry of the config reference can be read alone."""

import re
from types import NoneType
from typing import Literal, get_args, get_origin

import pytest

from megarl.config.methods import ADVANTAGES, METHODS, OBJECTIVES
from megarl.config.values import SECTIONS, SETTINGS, alternatives

HELP = {key: setting.metadata["doc"] for key, setting in SETTINGS.items()}
OTHER_TEXTS = {name: " ".join(section.__doc__.split()) for name, section in SECTIONS.items()} | {
    f"{key}={name}": entry.help
    for key, entries in {"name": METHODS, "objective": OBJECTIVES, "advantage": ADVANTAGES}.items()
    for name, entry in entries.items()
}
# A setting's help opens with a verb, perhaps after a phrase such as "In ACPO,". Add yours here if it is missing.
VERBS = """add apply ask begin build cache call cap choose clamp clip compute connect copy count cut decay derive
discount divide draw drop end estimate evaluate fetch finish generate give go handle have hold insert join keep leave
let limit load log map measure multiply name normalize offer offload overlap pack parse pass penalize pick put raise
read reduce replace return reward run sample save scale score search send show shuffle sort split start stop subtract
take time train treat truncate turn use wait weight widen wrap write"""
UNITS = {"_seconds": "seconds", "_minutes": "minutes", "_mb": "MiB", "_chars": "characters", "max_tokens": "tokens"}


def faults(text):
    """Return the signs that a text is made of fragments, or leans on the entry before it."""
    found = [] if text.endswith(".") else ["no full stop"]
    for sentence in re.split(r"(?<=\.) (?=[A-Z`])", text):
        if len(sentence.split()) < 3 and not sentence.startswith("See ["):
            found.append(f"too short: {sentence}")
        if re.match(r"(And|Or|So|Of|That|Its|Their|Default)\b|`[^`]+`:|[a-z]", sentence):
            found.append(f"a fragment: {sentence}")
    return found


def opens_with_a_verb(text):
    return re.sub(r"^((In|After) [^,]+,|Also) ", "", text).split()[0].lower() in VERBS.split()


@pytest.mark.parametrize(
    "text", ["And so many last ones.", "Required. A name or a folder.", "Use this. `auto`: on for a CPU.", "Use it now"]
)
def test_the_check_notices_fragments(text):
    assert faults(text)


def test_every_entry_is_made_of_whole_sentences():
    assert {key: faults(text) for key, text in (HELP | OTHER_TEXTS).items() if faults(text)} == {}
    assert [key for key, text in HELP.items() if not opens_with_a_verb(text)] == []


def test_every_entry_says_what_null_and_auto_mean():
    missing = []
    for key, setting in SETTINGS.items():
        kinds = alternatives(setting.type)
        words = {word for kind in kinds if get_origin(kind) is Literal for word in get_args(kind)} & {"auto", "none"}
        words |= {"null"} if NoneType in kinds else set()
        missing += [(key, word) for word in words if f"`{word}`" not in HELP[key]]
    assert missing == []


def test_every_quantity_has_its_unit():
    assert [key for key in HELP for end, unit in UNITS.items() if key.endswith(end) and unit not in HELP[key]] == []


def test_entries_name_only_keys_that_exist():
    text = " ".join((HELP | OTHER_TEXTS).values())
    named = set(re.findall(rf"`((?:{'|'.join(SECTIONS)})\.\w+)[`=]", text))
    assert len(named) > 30 and named <= SETTINGS.keys()
