import itertools

from keyedlock.sqlite import SQLiteBackend, _clock
from tests.support.store_parity import LEASE, check_parity, for_all_seeds, play_on


@for_all_seeds
def test_memory_and_sqlite_decide_alike(tmp_path, first_seed, monkeypatch):
    paths = (tmp_path / f"{number}.db" for number in itertools.count())

    def set_clock(now):
        monkeypatch.setattr(_clock, "system_clocks", lambda: (now, now))

    def on_sqlite(*case):
        return play_on(SQLiteBackend(next(paths), lease=LEASE), set_clock, *case)

    check_parity(on_sqlite, first_seed, monkeypatch)
