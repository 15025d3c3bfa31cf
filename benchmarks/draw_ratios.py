"""Draws docs/images/ratios.svg from the table in docs/performance.md: `python -m benchmarks.draw_ratios`."""

import math
import re
from pathlib import Path

from benchmarks.draw_keys import GREY, text

DOCS = Path(__file__).parents[1] / "docs"
# A bar's label, and a pattern for its row. A ratio of times is inverted, so that longer is always faster.
BARS = {
    "Fresh keys / asyncio-keyed-lock": r"fresh keys.*asyncio-keyed-lock",
    "Fresh keys / a weak dict of asyncio.Lock": r"fresh keys.*WeakValueDictionary",
    "One hot key / asyncio-keyed-lock": r"One key.*asyncio-keyed-lock",
    "One hot key / asyncio.Lock": r"One key.*bare",
    "One Bucket / aiolimiter": r"time against aiolimiter",
    "Redis, 256 tasks / redis-py": r"Redis, 256 tasks on their own keys",
    "Redis, one task / redis-py": r"Redis, one task:",
    "Redis, one hot key / redis-py": r"sleep=0\.1: rate",
    "Redis, rates / limits": r"Window: against limits",
    "Redis, 32 threads / redis-py": r"threads=32, keys=32",
    "Redis, one thread / redis-py": r"threads=1,",
    "PostgreSQL, 256 tasks / advisory locks": r"PostgreSQL, 256 tasks",
    "PostgreSQL, one task / advisory locks": r"PostgreSQL, one task",
    "SQLite, 256 tasks / filelock": r"SQLite, 256 tasks",
    "SQLite, one task / filelock": r"SQLite, one task",
    "SQLite, one rate at a time / PyrateLimiter": r"SQLite, rate decisions.* 1 at",
    "Pool / gather over locks": r"pool\.process",
    "Kafka / a task per partition": r"aiokafka, 4 partitions",
    "Commands / SAQ": r"SAQ",
}
WIDTH, LEVEL, DOUBLING, STEP = 800, 470, 50, 24


def speedups():
    rows = re.findall(r"^\| (.+?) \| ([\d.]+)x \|", (DOCS / "performance.md").read_text(), re.MULTILINE)
    for label, pattern in BARS.items():
        work, ratio = next(row for row in rows if re.search(pattern, row[0]))
        yield label, 1 / float(ratio) if "time against" in work else float(ratio)


def shapes():
    yield text(LEVEL, 16, "← the peer is faster | keyedlock is faster →   (log scale)", size=13)
    for number, (label, speedup) in enumerate(speedups()):
        y, length = 30 + number * STEP, math.log2(speedup) * DOUBLING
        colour = "#2a9d8f" if speedup >= 1 else "#e76f51"
        yield text(10, y + 13, label, anchor="start")
        place = f'x="{LEVEL + min(length, 0):.1f}" y="{y}" width="{abs(length):.1f}" height="16"'
        yield f'<rect {place} fill="{colour}"/>'
        yield text(LEVEL + max(length, 0) + 6, y + 13, f"{speedup:.2g}x", anchor="start")
    yield f'<path d="M{LEVEL} 24v{len(BARS) * STEP + 4}" stroke="{GREY}"/>'


if __name__ == "__main__":
    size = f'viewBox="0 0 {WIDTH} {len(BARS) * STEP + 36}" width="{WIDTH}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif">'
    (DOCS / "images" / "ratios.svg").write_text("\n".join([opening, *shapes(), "</svg>\n"]))
