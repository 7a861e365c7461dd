"""Detects LaTeX commands that YAML's double quotes would turn into control characters."""

import re

import yaml

from megarl.core.errors import UserError

_FIX = "Put the text in single quotes or in a `|` block, where a backslash is text, or double each backslash."
_ESCAPE = re.compile(r"\\(?P<word>[A-Za-z]+|.)", re.DOTALL)
_RARE_ESCAPES = "abefvLNP"  # Before a letter, nobody means a bell, a backspace or a form feed.
# A tab, a carriage return or a newline is often meant, so only whole commands count.
_COMMAND = re.compile(
    r"text(bf|it|rm|tt|sf)?|times|theta|tan|tau|tfrac|tilde|triangle|to|right(arrow)?|rho|rangle|rfloor|rceil|rm"
    r"|neq|nabla|notin|nmid|newline"
)


def check_escapes(text: str, place: object) -> None:
    """Refuse a command such as `\\boxed` inside double quotes. Other mistakes are left to the YAML parser."""

    def locate(line: int) -> str:
        return f"{place}, line {line + 1}" if "\n" in text else str(place)

    try:
        for token in yaml.scan(text):
            if isinstance(token, yaml.ScalarToken) and token.style == '"':
                _check_quoted(text[token.start_mark.index : token.end_mark.index], locate(token.start_mark.line))
    except yaml.YAMLError as error:
        if isinstance(error, yaml.MarkedYAMLError) and "escape" in str(error.problem) and error.problem_mark:
            raise UserError(
                f"{locate(error.problem_mark.line)}: in double quotes, a backslash starts an escape. {_FIX}"
            ) from error


def _check_quoted(quoted: str, place: str) -> None:
    for escape in _ESCAPE.finditer(quoted):
        word = escape["word"]
        if (len(word) > 1 and word[0] in _RARE_ESCAPES) or _COMMAND.fullmatch(word):
            character = "a backspace" if word[0] == "b" else "a control character"
            raise UserError(
                f"{place}: in double quotes, YAML turns the \\{word[0]} of \\{word} into {character}. {_FIX}"
            )
