"""A hand-written page with a place for the latest figures."""

from pathlib import Path

from emberfs.errors import SetupError

BEGIN = "<!-- `make bench` writes from here -->"
END = "<!-- to here -->"


def around_figures(page: Path) -> tuple[str, str]:
    before, _, rest = page.read_text(encoding="utf-8").partition(BEGIN)
    _, found, after = rest.partition(END)
    if not found:
        raise SetupError(f"{page} has no place for figures; add the lines {BEGIN} and {END}")
    return before, after


def put_figures(page: Path, figures: str) -> None:
    before, after = around_figures(page)
    page.write_text(f"{before}{BEGIN}\n\n{figures}\n{END}{after}", encoding="utf-8")
