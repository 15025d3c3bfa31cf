"""Run random programs, count each kind of breach, and show the first program of each kind."""

import argparse
import collections
import sys
from pathlib import Path

from tests.combinations import program as vocabulary
from tests.combinations.checker import check
from tests.combinations.generator import FEATURES, generate
from tests.combinations.report import report
from tests.combinations.runner import run


def main():
    parser = argparse.ArgumentParser("python -m tests.combinations", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the seed of the first program")
    parser.add_argument("--programs", type=int, default=1, help="how many to run")
    parser.add_argument("--file", type=Path, help="run the program that this file holds, as it was printed")
    parser.add_argument("--eager", action="store_true", help="use eager tasks, on Python 3.12 or later")
    parser.add_argument("--without", action="append", default=[], choices=FEATURES, metavar="FEATURE")
    parser.add_argument("--brief", action="store_true", help="only count, and show no programs")
    options = parser.parse_args()
    if options.eager and sys.version_info < (3, 12):
        parser.error("--eager needs Python 3.12 or later")
    return replay(options) if options.file else search(options)


def replay(options):
    program = eval(options.file.read_text(), dict(vars(vocabulary)))
    history = run(program, eager=options.eager)
    breaches = check(program, history)
    print(*history.attempts, *breaches, sep="\n")
    return bool(breaches)


def search(options):
    seeds_of = collections.defaultdict(list)
    for seed in range(options.seed, options.seed + options.programs):
        program = generate(seed, options.without)
        breaches = {each[:2]: each for each in check(program, run(program, eager=options.eager))}
        for kind, breach in breaches.items():
            if kind not in seeds_of and not options.brief:
                print(report(seed, program, breach, eager=options.eager, without=options.without), end="\n\n")
            seeds_of[kind].append(seed)
    for (rule, what), seeds in sorted(seeds_of.items()):
        print(f"{rule}: {what}, in {len(seeds)} programs. Seeds: {' '.join(map(str, seeds[:8]))}")
    print(f"{len(set().union(*seeds_of.values()))} of {options.programs} programs failed.")
    return bool(seeds_of)


if __name__ == "__main__":
    sys.exit(main())
