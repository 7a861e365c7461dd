"""Every command, argument and option explains itself in `--help`."""

import re

import pytest
from typer.main import get_command

from megarl.cli.main import app, main


def commands(group, words=()):
    """Return every command below `group`, by the words that call it."""
    found = {}
    for name, command in getattr(group, "commands", {}).items():
        found |= {(*words, name): command} | commands(command, (*words, name))
    return found


COMMANDS = commands(get_command(app))


@pytest.mark.parametrize("words", COMMANDS, ids=" ".join)
def test_a_command_and_each_of_its_parameters_have_help(words, capsys):
    command = COMMANDS[words]
    texts = {"the command": command.help} | {parameter.name: parameter.help for parameter in command.params}
    assert [name for name, text in texts.items() if not re.fullmatch(r"[A-Z]\S* \S+ .+\.", text or "", re.S)] == []
    with pytest.raises(SystemExit) as ended:
        main([*words, "--help"])
    assert ended.value.code == 0 and f"megarl {' '.join(words)}" in capsys.readouterr().out


def test_no_summary_is_cut_short_in_the_list_of_commands():
    width = 64  # What an 80-column terminal leaves beside the names.
    assert [words for words, command in COMMANDS.items() if command.get_short_help_str(width).endswith("...")] == []
