"""The installed command `nanopoly`, and the flags of train.py and study.py."""

import inspect
import runpy
import sys
from typing import Any

from nanopoly.configurator import STUDY_KEYS, Config, training_keys
from nanopoly.errors import COMMANDS


def main() -> None:
    """`nanopoly train ...` runs train.py, and so on, from any folder."""
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS.split():
        print(f"usage: nanopoly {COMMANDS.replace(' ', '|')} ...  (each takes --help)")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    runpy.run_module(f"nanopoly.{sys.argv.pop(1)}", run_name="__main__", alter_sys=True)


def parse_flags(argv: list[str], usage: str | None) -> tuple[str | None, dict[str, Any]]:
    """Split `CONFIG --a=1 --b 2 --c` into the config's path and {"a": "1", "b": "2", "c": True}."""
    path = None
    flags: dict[str, Any] = {}
    words = list(argv)
    while words:
        word = words.pop(0)
        if word in ("-h", "--help"):
            _print_help(usage)
            sys.exit(0)
        elif word.startswith("--"):
            key, equals, text = word.removeprefix("--").partition("=")
            if equals:
                _add(flags, key, text)
            elif words and _is_value(words[0], key, has_config=path is not None):
                _add(flags, key, words.pop(0))
            else:
                _add(flags, key, True)
        elif path is None:
            path = word
        else:
            raise ValueError(f"unexpected {word!r}; give one config file, then --key=value flags")
    return path, flags


def _is_value(word: str, key: str, has_config: bool) -> bool:
    """`--dataset corpus.py` is one flag, but `--decay_all my.py` is a flag and the config."""
    if word.startswith("--") or word == "-h":
        return False
    return has_config or not word.endswith(".py") or training_keys().get(key) is str


def _add(flags: dict[str, Any], key: str, value: Any) -> None:
    """A flag that takes a list may be repeated. Of any other, the last one counts."""
    if key in flags and key in ("ffn_file", "text_field"):
        earlier = flags[key] if isinstance(flags[key], list) else [flags[key]]
        flags[key] = [*earlier, value]
    elif key in flags and STUDY_KEYS.get(key) in (list, dict):
        flags[key] = f"{flags[key]},{value}"
    else:
        flags[key] = value


def _print_help(usage: str | None) -> None:
    """Config's fields and their comments are the help, so the two cannot drift apart."""
    fields_only, _, _ = inspect.getsource(Config).partition("    def ")
    _, _, body = fields_only.partition("class Config:\n")
    print(usage)
    print("Training keys:")
    print(*(line for line in body.splitlines() if "model_args" not in line), sep="\n")
    print("Model keys: each field of GPTConfig in model_NAME.py, such as ffn and n_layer.")
