"""Draws each turn's gap, from the output of `make bench ARGS=--each` on standard input, as SVG."""

import json
import sys
from statistics import median

ROWS = {
    "backchat": "backchat",
    "crowd": "backchat, 4 callers",
    "release": "earlier release",
    "release-crowd": "earlier release, 4 callers",
    "pipecat-tuned": "Pipecat, tuned",
    "speech-to-speech": "speech-to-speech, tuned",
    "pipecat": "Pipecat",
}
LEFT, WIDTH, ROW, SECONDS = 190, 560, 46, 6


def x_of(milliseconds):
    return LEFT + WIDTH * min(milliseconds / 1000 / SECONDS, 1)


def marks(turns, rows):
    bottom = ROW * len(rows) + 10
    for second in range(SECONDS + 1):
        x = x_of(1000 * second)
        yield f'<path d="M{x:.0f} 10V{bottom}" stroke="#ddd"/>'
        yield f'<text x="{x:.0f}" y="{bottom + 16}" text-anchor="middle">{second} s</text>'
    for row, (run, label) in enumerate(rows.items()):
        gaps = [turn["gap_ms"] for turn in turns if turn["run"] == run and turn["gap_ms"] is not None]
        y, colour = ROW * row + 33, "#2e9e5b" if run in ("backchat", "crowd") else "#999"
        yield f'<text x="10" y="{y + 4}">{label}</text>'
        for number, gap in enumerate(gaps):
            yield f'<circle cx="{x_of(gap):.0f}" cy="{y + number % 7 * 4 - 12}" r="3" fill="{colour}" opacity=".6"/>'
        if gaps:
            yield f'<path d="M{x_of(median(gaps)):.0f} {y - 18}v36" stroke="#000" stroke-width="2"/>'


def main():
    turns = [json.loads(line) for line in sys.stdin if line.startswith('{"run"')]
    rows = {run: label for run, label in ROWS.items() if any(turn["run"] == run for turn in turns)}
    size = f'width="{LEFT + WIDTH + 20}" height="{ROW * len(rows) + 36}"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">')
    print(f'<rect {size} fill="#fff"/>', *marks(turns, rows), "</svg>", sep="\n")


if __name__ == "__main__":
    main()
