"""``python -m float8comm``: whether compression works here, and whether it pays.

A command is a module with ``add_arguments(parser)`` and ``run(parser, args)``. Its docstring is its
help, and it ends on a fault with ``parser.error``, which prints one line.
"""

import argparse
import sys
from typing import NoReturn

from float8comm.cli import accuracy, check

_PROGRAM = "python -m float8comm"
_COMMANDS = {"accuracy": accuracy}  # with none of these, it is ``check``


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
    command.run(parser, parser.parse_args(words))
