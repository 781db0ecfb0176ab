"""Python as a program: its command line, helper processes, and whether it ends with an error."""

import os
import sys
from collections.abc import Iterable


def is_python(program: str) -> bool:
    """Whether a path is that of a Python interpreter, by its name."""
    name = os.path.basename(program).rstrip("dt").rstrip("0123456789.")  # as in python3.13t
    return name == "python" or program == sys.executable


def split_switches(word: str) -> tuple[str, str]:
    """Split a word such as ``-uEmpytest`` into its switches, and an option that takes a value."""
    letters = word[1:] if word.startswith("-") and not word.startswith("--") else ""
    end = next((index for index, letter in enumerate(letters) if letter in "cmWX"), len(letters))
    return letters[:end], letters[end:]


def split_command(arguments: Iterable[str]) -> tuple[str, list[str]]:
    """Split Python's arguments into its switches, and its script, module or code with theirs."""
    switches, words = "", iter(arguments)
    for word in words:
        if word == "--":
            break
        if word == "-" or not word.startswith("-"):
            return switches, [word, *words]
        letters, option = split_switches(word)
        switches += letters
        if option.startswith(("c", "m")):
            return switches, [*filter(None, [option[1:]]), *words]
        if len(option) == 1:
            next(words, "")  # its value
    return switches, list(words)


def program_name(command: list[str]) -> str:
    """The file name of what a command runs: for a Python, of its script or module."""
    program = command[0] if command else ""
    if is_python(program) and (words := split_command(command[1:])[1]):
        is_code = any(character in words[0] for character in " \n(")
        program = program if is_code else words[0]
    return os.path.basename(program)


def helper_command(module: str, *arguments: str) -> list[str]:
    """The command that calls ``main()`` of a module in a new Python process.

    It skips site-packages for speed, so the module may use only the standard library.
    """
    root = os.path.abspath(os.path.join(__file__, "..", "..", ".."))
    program = f"import sys; sys.path.append({root!r}); from {module} import main; main()"
    return [sys.executable, "-S", "-P", "-c", program, *arguments]


def uncaught_exception() -> BaseException | None:
    """The exception that has ended the main program, if one has."""
    error: BaseException | None = getattr(sys, "last_value", None)
    if error is None or error.__traceback__ is None or hasattr(sys, "ps1"):
        return None
    return error if error.__traceback__.tb_frame.f_back is None else None  # else a tool's record
