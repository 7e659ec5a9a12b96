"""A service's TOML file, whose keys are the names of its flags."""

import codecs
import difflib
import os
import tomllib
from collections.abc import Collection
from pathlib import Path

from emberfs.cli.network_flags import PATHS
from emberfs.errors import SetupError

MAX_FILE_BYTES = 1 << 20


def read_config(path: Path, known: Collection[str]) -> dict[str, str]:
    """Each value as it would be typed after its flag, by the parameter's name."""
    values: dict[str, str] = {}
    for written, value in _parse(path).items():
        key = written.strip().lower().replace("-", "_")
        if key not in known:
            choices = difflib.get_close_matches(key, known, n=1) or sorted(known)
            raise SetupError(
                f"{path}: {written!r} is not a setting of this service; "
                f"remove it or use {', '.join(choices)}"
            )
        if key in values:
            raise SetupError(f"{path}: {key} is set twice; keep one")
        if not isinstance(value, str | int | float):
            raise SetupError(f"{path}: {key} is not one value; write a string, number or boolean")
        text = str(value).strip()
        if not text:
            raise SetupError(f"{path}: {key} is empty; give it a value or remove it")
        # A service is seldom started where its file was written.
        is_path = key == "data_dir" or key in PATHS
        values[key] = str(path.parent / os.path.expanduser(text)) if is_path else text
    return values


def _parse(path: Path) -> dict[str, object]:
    with path.open("rb") as file:
        raw = file.read(MAX_FILE_BYTES + 1)
    if len(raw) > MAX_FILE_BYTES:
        raise SetupError(f"{path} is over 1 MiB; name a TOML file of settings")
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = raw.decode("utf-16" if wide else "utf-8-sig")
        return tomllib.loads(text.replace("\r\n", "\n").replace("\r", "\n"))
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise SetupError(f'{path} is not TOML: {error}; write lines like name = "a"') from None
