import sys

import pytest

from tests.combinations import program as vocabulary
from tests.combinations.checker import check
from tests.combinations.generator import generate
from tests.combinations.report import report
from tests.combinations.runner import run

# With no GIL, a collection also walks what is frozen, so a program takes longer the more its process holds.
# A batch must fit in the timeout even then.
PROGRAMS, BATCH = 1000, 20


@pytest.mark.parametrize("first_seed", range(0, PROGRAMS, BATCH))
def test_random_programs_keep_the_promises(first_seed):
    for seed in range(first_seed, first_seed + BATCH):
        program, eager = generate(seed), sys.version_info >= (3, 12) and seed % 2 == 1
        breaches = check(program, run(program, eager=eager))
        assert not breaches, report(seed, program, breaches[0], eager=eager)


def test_a_printed_program_can_be_read_back():
    for seed in range(20):
        assert eval(repr(generate(seed)), dict(vars(vocabulary))) == generate(seed)


def test_a_program_has_the_same_history_each_time():
    for seed in range(10):
        first, second = ([str(each) for each in run(generate(seed)).attempts] for _ in range(2))
        assert first == second
