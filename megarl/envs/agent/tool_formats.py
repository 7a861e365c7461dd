"""Defines the tool-call formats, and detects which of them a chat template uses."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from megarl.config.schema import Config
from megarl.core.errors import UserError
from megarl.data.chat_template import QUESTION, render_sample
from megarl.envs.agent.tool_calls import (
    BARE_CALL,
    CLOSING,
    OPENING,
    Schemas,
    ToolCall,
    parse_glm_call,
    parse_hermes_call,
    parse_llama_call,
    parse_qwen_call,
)

_SAMPLE_CALL = ToolCall("sample_tool", {"sample_key": "sample value"})
_SAMPLE_PARAMETERS = {
    "type": "object",
    "properties": {"sample_key": {"type": "string", "description": "Sample."}},
    "required": ["sample_key"],
}
SAMPLE_SCHEMAS = [
    {
        "type": "function",
        "function": {"name": "sample_tool", "description": "Sample.", "parameters": _SAMPLE_PARAMETERS},
    }
]


@dataclass(frozen=True)
class ToolFormat:
    """One way to write a tool call: how to parse it, write it, ask for it and recognise it."""

    name: str  # As in agent.tool_format.
    parse: Callable[[str, Schemas], ToolCall | None]
    write: Callable[[ToolCall], str]
    instruction: str  # The sentence of a system prompt that asks for it.
    description_pattern: str  # Matches a system prompt that explains this format.
    attempt_pattern: str = OPENING  # Found in a turn that tries to call a tool, even if the call does not parse.
    stop_strings: tuple[str, ...] = (CLOSING,)
    arguments_key: str = "arguments"  # What error messages to the model call the arguments.
    start_pattern: str = OPENING  # Matches where each call of a turn begins.

    def parse_all(self, text: str, schemas: Schemas) -> tuple[str, list[ToolCall]]:
        """Return the text before a turn's first call, and each call that parses and has a mapping as its arguments."""
        calls = dict(self._calls_by_position(text, schemas))
        return text[: min(calls, default=len(text))], list(calls.values())

    def _calls_by_position(self, text: str, schemas: Schemas) -> Iterator[tuple[int, ToolCall]]:
        """Cut the text wherever a call may start, and yield each call with its position.

        A cut may lie inside an argument. So a piece is tried with those since the last call first, and then alone.
        """
        cuts = [found.start() for found in re.finditer(self.start_pattern, text)]
        unparsed: list[int] = []  # Where each piece since the last call starts.
        for cut, end in pairwise([*cuts, len(text)]):
            unparsed.append(cut)
            for start in sorted({unparsed[0], cut}):
                call = self.parse(text[start:end], schemas)
                if call and isinstance(call.arguments, dict):
                    yield start, call
                    unparsed.clear()
                    break


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _as_tag_text(value: Any) -> str:
    return value if isinstance(value, str) else _as_json(value)


def _write_hermes(call: ToolCall) -> str:
    return f"{OPENING}\n{_as_json({'name': call.name, 'arguments': call.arguments})}\n{CLOSING}"


def _write_llama(call: ToolCall) -> str:
    return _as_json({"name": call.name, "parameters": call.arguments})


def _write_qwen(call: ToolCall) -> str:
    arguments = [f"<parameter={key}>\n{_as_tag_text(value)}\n</parameter>" for key, value in call.arguments.items()]
    return "\n".join([OPENING, f"<function={call.name}>", *arguments, "</function>", CLOSING])


def _write_glm(call: ToolCall) -> str:
    pairs = call.arguments.items()
    arguments = [f"<arg_key>{key}</arg_key>\n<arg_value>{_as_tag_text(value)}</arg_value>" for key, value in pairs]
    return "\n".join([f"{OPENING}{call.name}", *arguments, CLOSING])


_PLACEHOLDER = ToolCall("TOOL", {"KEY": "VALUE"})
# This matches a call but not a tool's schema, which has its description between the name and the parameters.
_NAME_THEN_PARAMETERS = r'\{\s*"name"\s*:[^,{}]+,\s*"parameters"'

HERMES = ToolFormat(
    "hermes",
    lambda text, _: parse_hermes_call(text),
    _write_hermes,
    f'To use a tool, end your turn with {OPENING}{{"name": "TOOL", "arguments": {{"KEY": "VALUE"}}}}{CLOSING}.',
    description_pattern=rf"""(?s)(?=.*{OPENING})(?=.*\{{[^{{}}]*["']arguments["'])""",
)
LLAMA_JSON = ToolFormat(
    "llama_json",
    lambda text, _: parse_llama_call(text),
    _write_llama,
    f"To use a tool, reply with only {_write_llama(_PLACEHOLDER)}.",
    description_pattern=rf"(?s)(?!.*{OPENING}).*{_NAME_THEN_PARAMETERS}",
    attempt_pattern=rf"<\|python_tag\|>|{_NAME_THEN_PARAMETERS}",
    stop_strings=(),
    arguments_key="parameters",
    start_pattern=rf"(<\|python_tag\|>\s*)?{BARE_CALL}",
)
QWEN_XML = ToolFormat(
    "qwen_xml",
    parse_qwen_call,
    _write_qwen,
    f"To use a tool, end your turn with:\n{_write_qwen(_PLACEHOLDER)}\n",
    description_pattern="(?s).*<function=.*<parameter=",
    attempt_pattern=f"{OPENING}|<function=",
    start_pattern=rf"({OPENING}\s*)?<function=",
)
GLM = ToolFormat(
    "glm",
    parse_glm_call,
    _write_glm,
    f"To use a tool, end your turn with:\n{_write_glm(_PLACEHOLDER)}\n",
    description_pattern="(?s).*<arg_key>.*<arg_value>",
)
# Llama's is last, since a call in another format may hold a JSON object.
FORMATS = {tool_format.name: tool_format for tool_format in (QWEN_XML, GLM, HERMES, LLAMA_JSON)}


def choose_tool_format(config: Config, tokenizer: Any) -> ToolFormat:
    """Return the format that `agent.tool_format` selects. Raise UserError if `auto` finds an unknown one."""
    if config.agent.tool_format != "auto":
        return FORMATS[config.agent.tool_format]
    if (found := template_tool_format(tokenizer)) is None:
        raise UserError(
            "The model's chat template writes tool calls in a format that megarl does not know. Set agent.tool_format "
            f"to one of {', '.join(sorted(FORMATS))}: the system prompt then lists the tools and asks for that format."
        )
    return found


def uses_native_format(config: Config, tokenizer: Any) -> bool:
    """Return whether the run's format is the chat template's own.

    A template that is given the tools asks for its own format, so it may be given them only in that case.
    """
    native = template_tool_format(tokenizer)
    return native is not None and config.agent.tool_format in ("auto", native.name)


def template_tool_format(tokenizer: Any) -> ToolFormat | None:
    """Return the format of the chat template, Hermes for a template that has none, or None for an unknown one."""
    call = {"id": "sample123", "type": "function", "function": vars(_SAMPLE_CALL)}
    turn = {"role": "assistant", "content": "", "tool_calls": [call]}
    written = render_sample([QUESTION, turn], tokenizer, SAMPLE_SCHEMAS).partition(QUESTION["content"])[2]
    if "sample value" in written:
        return next((known for known in FORMATS.values() if _is_written_in(known, written)), None)
    # The template does not render `tool_calls`, so only the instructions that it adds can show its format.
    with_tools = render_sample([QUESTION], tokenizer, SAMPLE_SCHEMAS)
    if shown := formats_shown_in(with_tools):
        return shown[0]
    added_words = _words(with_tools) - _words(f"{render_sample([QUESTION], tokenizer)} {SAMPLE_SCHEMAS} system")
    return None if added_words or "tool_calls" in str(tokenizer.chat_template) else HERMES


def formats_shown_in(text: str) -> list[ToolFormat]:
    """Return the formats that a system prompt explains."""
    return [known for known in FORMATS.values() if re.match(known.description_pattern, text)]


def with_tool_instructions(system: str, ask_for: ToolFormat | None, tools: Schemas | None, note: str = "") -> str:
    """Return a system prompt that also asks for a format, unless it shows it already, adds a note and lists the tools.

    Pass None for a part that the chat template writes itself.
    """
    paragraphs = [system]
    if ask_for and ask_for not in formats_shown_in(system):
        paragraphs.append(ask_for.instruction.strip())
    if note:
        paragraphs.append(note)
    if tools is not None:
        paragraphs.append("Your tools:\n" + "\n".join(_as_json(schema["function"]) for schema in tools))
    return "\n\n".join(paragraphs)


def _is_written_in(tool_format: ToolFormat, text: str) -> bool:
    """Return whether the text is the sample call in that format. Many formats wrap a JSON object in other markers."""
    if tool_format is LLAMA_JSON and formats_shown_in(text) != [LLAMA_JSON]:
        return False
    return tool_format.parse(text, SAMPLE_SCHEMAS) == _SAMPLE_CALL


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))
