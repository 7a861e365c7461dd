"""Parsing `data.template`: telling the braces that name a field from those that are text or LaTeX."""

import re
from dataclasses import dataclass
from functools import lru_cache

_EXPLICIT_PREFIX = "row."
_NAME = r"[^\W\d][\w -]*(?:\.\w[\w -]*|\[\w+\])*"  # Such as `title`, `meta.level` and `choices[0]`.
_BRACED_NAME = re.compile(rf"\{{(?P<name> *{_NAME})\}}")
_BRACE_OR_ESCAPE = re.compile(r"\\.|[{}]")

_COMMAND = r"\\(?![nrt]\Z)[A-Za-z]+\*?"  # A lone \n, \r or \t is an escape that the shell did not expand.
_OPTIONAL_ARGUMENT = r"(?:\[[^\]]*\])?"
_BEFORE_LATEX_ARGUMENT = re.compile(rf"(?:{_COMMAND}{_OPTIONAL_ARGUMENT}|boxed|[_^])\Z")


@dataclass(frozen=True)
class Placeholder:
    """A pair of braces in a template that is replaced by a value from the data's row."""

    written: str  # As it stands in the template, with its braces.
    name: str  # The field's name, with dots if it is nested.
    is_explicit: bool  # It is written `{row.NAME}`, which is never text.

    @property
    def may_be_text(self) -> bool:
        """Whether it could be maths or prose, as `{x}` and `{your answer}` are unless the row has such a field."""
        return not self.is_explicit and (len(self.name) == 1 or " " in self.written or "-" in self.name)


@lru_cache(64)
def split_template(template: str) -> tuple[str | Placeholder, ...]:
    """Split a template into its text and its placeholders, in order."""
    latex = _latex_arguments(template)
    parts: list[str | Placeholder] = []
    done = 0
    for match in _BRACED_NAME.finditer(template):
        start, end = match.span()
        name = match["name"].strip().replace("[", ".").replace("]", "")
        is_explicit = name.startswith(_EXPLICIT_PREFIX)
        if match[0] != "{prompt}" and not is_explicit:
            if template.endswith("\\", 0, start) or any(start in argument for argument in latex):
                continue
            if template.endswith("{", done, start) and template.startswith("}", end):
                parts += [template[done : start - 1], match[0]]
                done = end + 1
                continue
        parts += [template[done:start], Placeholder(match[0], name.removeprefix(_EXPLICIT_PREFIX), is_explicit)]
        done = end
    return (*parts, template[done:])


def placeholders(template: str) -> list[Placeholder]:
    """Return the placeholders of a template, `{prompt}` included."""
    return [part for part in split_template(template) if isinstance(part, Placeholder)]


def _latex_arguments(template: str) -> list[range]:
    """Return the spans of braces that belong to LaTeX.

    Those are the braces after a command, `_`, `^` or another such argument, and the braces before a `^`.
    """
    arguments: list[range] = []
    unclosed = []
    for match in _BRACE_OR_ESCAPE.finditer(template):
        if match[0] == "{":
            unclosed.append(match.start())
        elif match[0] == "}" and unclosed:
            start = unclosed.pop()
            follows_argument = any(argument.stop == start for argument in arguments)
            is_base = template.startswith("^", match.end())
            if follows_argument or is_base or _BEFORE_LATEX_ARGUMENT.search(template, 0, start):
                arguments.append(range(start, match.end()))
    return arguments
