"""``python -m float8comm``: whether compression works here, and whether it pays.

A command is a module with ``add_arguments(parser)`` and ``run(parser, args)``. Its docstring is its
help, and it ends on a fault with ``parser.error``, which prints one line.
"""

import argparse
import sys
from itertools import pairwise
from typing import NoReturn

from float8comm.cli import accuracy, check, compare, run

_PROGRAM = "python -m float8comm"
_COMMANDS = {"run": run, "compare": compare, "accuracy": accuracy}  # with none, it is ``check``
_SCRIPT_POSITIONS = {run: 1, compare: 0}  # among the words that are not options
_OPTIONS_WITH_VALUES = "--recipes", "--steps", "--json"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        sys.exit(f"float8comm: {message}")


def main() -> None:
    words, parser = sys.argv[1:], _Parser(_PROGRAM)
    if words and words[0] in _COMMANDS:
        parser.prog += f" {words[0]}"
        command = _COMMANDS[words.pop(0)]
    else:
        parser.epilog = " ".join(f"{_PROGRAM} {name}: {c.__doc__}" for name, c in _COMMANDS.items())
        command = check
    parser.description = command.__doc__
    command.add_arguments(parser)
    end = len(words)
    if command in _SCRIPT_POSITIONS:
        parser.allow_abbrev, end = False, _end_of_own_words(words, _SCRIPT_POSITIONS[command])
    parser.set_defaults(script_arguments=words[end:])
    command.run(parser, parser.parse_args(words[:end]))


def _end_of_own_words(words: list[str], script_position: int) -> int:
    """Finds the script's name, past which argparse would take some of its flags for ours."""
    ends = [
        index + 1
        for index, (before, word) in enumerate(pairwise(["", *words]))
        if not word.startswith("-") and before not in _OPTIONS_WITH_VALUES
    ]
    return ends[script_position] if script_position < len(ends) else len(words)
