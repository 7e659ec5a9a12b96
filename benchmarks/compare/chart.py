"""A record's verdicts as an SVG: a bar for each, from parity, on a logarithmic scale."""

import math
from collections.abc import Iterator, Sequence
from html import escape

from benchmarks.compare.record import Record
from benchmarks.compare.rows import API, DURABLE, MACHINE, MOUNT, SPECS
from benchmarks.compare.verdicts import Verdict, verdicts

# Middle tones, since the page behind may be white or black. The colours also differ to the
# colour-blind.
_INK = "#737d88"
_FASTER = "#2f86d6"
_SLOWER = "#d9631e"

_WIDTH = 880
_LEFT, _RIGHT = 256, 586  # Of the plot.
_TOP = 76
_LINE = 20


class _Scale:
    def __init__(self, judged: Sequence[Verdict]) -> None:
        values = [0.5, 2.0]
        values += (v for each in judged for v in (each.lowest, each.highest, each.target.times))
        self._low = math.floor(math.log2(min(values)))
        self._high = math.ceil(math.log2(max(values)))

    def x(self, ratio: float) -> float:
        share = (math.log2(ratio) - self._low) / (self._high - self._low)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def ticks(self) -> Iterator[tuple[float, str]]:
        for power in range(self._low, self._high + 1):
            yield self.x(2.0**power), str(2**power) if power >= 0 else f"1/{2**-power}"


def chart(record: Record) -> str:
    judged = list(verdicts(record))
    scale = _Scale(judged)
    limits = [each for each in judged if MACHINE in each.target.against]
    peers = [each for each in judged if each not in limits]
    groups = {
        "Python API, against the peers' mounts": [v for v in peers if v.target.system == API],
        "Mount, against the peers' mounts": [v for v in peers if v.target.system == MOUNT],
        "Against the machine's limits": limits,
    }
    body, y = [], _TOP
    for heading, group in groups.items():
        if group:
            y += _LINE + 6
            body.append(_text(8, y, heading, 'font-weight="bold"'))
            body += _grid(scale, y + 6, y + 6 + _LINE * len(group))
        for verdict in group:
            y += _LINE
            body += _bar(scale, verdict, y)
    headline = "How many times as fast as the best of MooseFS, GlusterFS and SeaweedFS"
    key = "Bars are medians, thin lines the lowest to the highest round, diamonds the targets."
    notes = [
        f"* Against {DURABLE[0]}, the one peer that has the data on every disk when fsync returns.",
        f"{record.machine}. {record.settings}.",
    ]
    height = y + 16 + 16 * len(notes) + 8
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {height}" '
            f'width="{_WIDTH}" font-family="Helvetica,Arial,sans-serif" font-size="13" '
            f'fill="{_INK}" role="img">',
            f"<title>{headline}</title>",
            _text(8, 20, headline, 'font-size="16" font-weight="bold"'),
            _text(8, 39, key),
            _text(scale.x(1) - 8, _TOP - 11, "← slower", f'text-anchor="end" fill="{_SLOWER}"'),
            _text(scale.x(1) + 8, _TOP - 11, "faster →", f'fill="{_FASTER}"'),
            *(_text(x, _TOP + 6, label, 'text-anchor="middle"') for x, label in scale.ticks()),
            *body,
            *(_text(8, y + 30 + 16 * at, note, 'font-size="11"') for at, note in enumerate(notes)),
            "</svg>\n",
        ]
    )


def _grid(scale: _Scale, top: int, bottom: int) -> Iterator[str]:
    lines = "".join(f"M{x} {top}V{bottom}" for x, _ in scale.ticks())
    yield f'<path d="{lines}" stroke="{_INK}" opacity=".25"/>'
    yield f'<path d="M{scale.x(1)} {top}V{bottom}" stroke="{_INK}"/>'


def _bar(scale: _Scale, verdict: Verdict, y: int) -> Iterator[str]:
    target, middle = verdict.target, y - 4
    title, against = SPECS[target.row].title, verdict.against
    if MACHINE in target.against:
        title = f"{'API' if target.system == API else 'Mount'}: {title[0].lower()}{title[1:]}"
    elif target.against == DURABLE:
        against += "*"
    colour = _FASTER if verdict.ratio >= 1 else _SLOWER
    yield _text(16, y, title)
    yield (
        f'<path d="M{scale.x(1)} {middle}H{scale.x(verdict.ratio)}" '
        f'stroke="{colour}" stroke-width="12"/>'
    )
    yield (
        f'<path d="M{scale.x(verdict.lowest)} {middle}H{scale.x(verdict.highest)}" '
        f'stroke="{_INK}" stroke-width="2"/>'
    )
    yield (
        f'<path d="M{scale.x(target.times)} {middle - 5}l5 5-5 5-5-5z" '
        'fill="#fff" stroke="#24292f"/>'
    )
    ratio = f"{verdict.ratio:.{1 if verdict.ratio >= 10 else 2}f}\N{MULTIPLICATION SIGN}"
    yield _text(_RIGHT + 52, y, ratio, f'text-anchor="end" font-weight="bold" fill="{colour}"')
    yield _text(_RIGHT + 58, y, against)
    if not verdict.met:
        result, style = "void: cached" if verdict.cached else "target missed", f'fill="{_SLOWER}"'
    else:
        result, style = "a peer absent" if verdict.absent else "target met", ""
    yield _text(_WIDTH - 8, y, result, f'text-anchor="end" {style}'.strip())


def _text(x: float, y: float, words: str, attributes: str = "") -> str:
    return f'<text x="{x}" y="{y}" {attributes}'.strip() + f">{escape(words, quote=False)}</text>"
