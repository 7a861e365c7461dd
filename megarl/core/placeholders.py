"""Which braces in `data.template` name a field, and which are text or LaTeX."""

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
    """A pair of braces that a row's value takes the place of."""

    written: str
    name: str  # Dotted if nested.
    is_explicit: bool  # It is written `{row.NAME}`, which is never text.

    @property
    def may_be_text(self) -> bool:
        """Whether it reads as maths or prose, as `{x}` and `{your answer}` do, unless the row has such a field."""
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
    """Return where braces follow a command, a subscript or power sign, or another argument, or precede a power."""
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
