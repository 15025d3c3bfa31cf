"""Run a group of `KeyedConsumer` processes on each client and protocol under faults, and judge what they did.

The seed fixes the records, the faults and whom they hit. How they interleave is up to the machine, so a run
that finds a breach keeps its histories and logs.
"""

import argparse
import asyncio
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from random import Random

from tests.chaos.__main__ import count, print_table
from tests.chaos.kafka.checker import CHECKS
from tests.chaos.kafka.faults import FAULTS, deal
from tests.chaos.kafka.member import SESSION_SECONDS
from tests.chaos.kafka.plants import PLANTS
from tests.chaos.kafka.run import CLIENTS, run


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.kafka", description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument(
        "--faults", type=count, default=7, help=f"of about 12 s; {len(FAULTS)} have every kind"
    )
    parser.add_argument("--kind", choices=list(FAULTS), action="append", help="default: all")
    parser.add_argument("--client", choices=CLIENTS, action="append", help="default: all")
    parser.add_argument("--plant", choices=list(PLANTS), help="a bug for the run to find")
    return parser.parse_args()


def report(verdicts):
    print_table("judged", {client: verdict.judged for client, verdict in verdicts.items()}, CHECKS)
    breaches = {client: Counter(check for check, _ in each.breaches) for client, each in verdicts.items()}
    if total := sum(each.total() for each in breaches.values()):
        print_table("BREACHES", breaches, CHECKS)
    for client, verdict in verdicts.items():
        for check in breaches[client]:
            for text in [text for each, text in verdict.breaches if each == check][:3]:
                print(f"\n{client}, {check}: {text}")
    return total


def main():
    arguments, began = parse_arguments(), time.monotonic()
    folder = Path(tempfile.mkdtemp(prefix="keyedlock-chaos-kafka-"))
    print(f"Histories go to {folder}, and stay there if the run fails.", flush=True)
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # Or each new member would compile everything anew.
        os.environ["PYTHONPYCACHEPREFIX"] = str(folder / "bytecode")
    faults = deal(arguments.faults, arguments.kind or list(FAULTS), Random(arguments.seed))
    clients = list(dict.fromkeys(arguments.client or CLIENTS))
    breaches = report(asyncio.run(run(folder, arguments.seed, faults, clients, arguments.plant)))
    print(
        f"\nSeed {arguments.seed}: {len(faults)} faults on each of {len(clients)} groups in "
        f"{time.monotonic() - began:.0f} s, with a session of {SESSION_SECONDS} s. {breaches} breaches."
    )
    if breaches:
        sys.exit(1)
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
