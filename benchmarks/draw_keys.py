"""Draws docs/images/keys.svg from a real run: `python -m benchmarks.draw_keys`."""

import asyncio
import random
import time
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from keyedlock import KeyedLock

PICTURE = Path(__file__).parents[1] / "docs" / "images" / "keys.svg"
JOBS_PER_KEY = 3

# The picture has no background, so its colours are mid-tones that show on white and on black.
COLOURS = {"ada": "#2f74d0", "bob": "#c2570c", "cho": "#1a8549", "dev": "#9256d9"}
GREY = "#737b85"
WIDTH, LEFT, RIGHT, ROW, BAR = 760, 56, 24, 26, 20


class Span(NamedTuple):
    key: str
    number: int
    start: float
    end: float


async def record(lock_for):
    """Ask for all the jobs at once, each under `lock_for(key)`, and return when each one ran."""
    durations = random.Random(3)
    spans = []

    async def job(key, number, seconds):
        async with lock_for(key):
            start = time.perf_counter() - began
            await asyncio.sleep(seconds)
            spans.append(Span(key, number, start, time.perf_counter() - began))

    jobs = [job(key, n + 1, durations.uniform(0.1, 0.35)) for n in range(JOBS_PER_KEY) for key in COLOURS]
    began = time.perf_counter()
    await asyncio.gather(*jobs)
    for key in COLOURS:
        own = [span for span in spans if span.key == key]
        assert all(a.number < b.number and a.end <= b.start for a, b in pairwise(own)), own
    return spans


def text(x, y, words, *, anchor="middle", fill=GREY, size=14, weight="normal"):
    style = f'text-anchor="{anchor}" fill="{fill}" font-size="{size}" font-weight="{weight}"'
    return f'<text x="{x:.1f}" y="{y}" {style}>{words}</text>'


def panel(title, spans, top, x_of):
    yield text(12, top + 16, title, anchor="start", size=15, weight="bold")
    rows = {key: top + ROW * (index + 1) for index, key in enumerate(COLOURS)}
    for key, y in rows.items():
        yield text(LEFT - 10, y + 15, key, anchor="end")
        yield f'<path d="M{LEFT} {y + BAR / 2}H{WIDTH - RIGHT}" stroke="{GREY}" stroke-opacity="0.25"/>'
    for key, number, start, end in spans:
        x, y, width = x_of(start), rows[key], x_of(end) - x_of(start) - 2
        yield f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{BAR}" rx="4" fill="{COLOURS[key]}"/>'
        yield text(x + width / 2, y + 15, number, fill="#fff", weight="bold")


def draw(runs):
    longest = max(span.end for spans in runs.values() for span in spans)

    def x_of(seconds):
        return LEFT + seconds / longest * (WIDTH - LEFT - RIGHT)

    shapes, top = [], 6
    for title, spans in runs.items():
        shapes += panel(title, spans, top, x_of)
        top += ROW * (len(COLOURS) + 1) + 10
    shapes.append(f'<path d="M{LEFT} {top}H{WIDTH - RIGHT}" stroke="{GREY}"/>')
    for tick in (half / 2 for half in range(int(longest * 2) + 1)):
        shapes.append(f'<path d="M{x_of(tick):.1f} {top}v5" stroke="{GREY}"/>')
        shapes.append(text(x_of(tick), top + 20, f"{tick:g} s", size=13))
    height = top + 30
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{WIDTH}" height="{height}" '
            f'viewBox="0 0 {WIDTH} {height}" role="img" font-family="Helvetica, Arial, sans-serif">',
            "<title>The same jobs under one asyncio.Lock and under a KeyedLock</title>",
            *shapes,
            "</svg>\n",
        ]
    )


async def main():
    one_lock = asyncio.Lock()
    return {
        "One asyncio.Lock: everyone waits for everyone": await record(lambda key: one_lock),
        "KeyedLock: users side by side, each user's jobs in order": await record(KeyedLock()),
    }


if __name__ == "__main__":
    PICTURE.write_text(draw(asyncio.run(main())))
