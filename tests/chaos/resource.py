"""Counters in SQLite that refuse a token lower than the last one they saw, and log each write they accept."""

import contextlib
import sqlite3

KEYS = ["0", "1"]

_SCHEMA = """
    PRAGMA journal_mode = WAL;
    CREATE TABLE counters (key TEXT PRIMARY KEY, token INTEGER DEFAULT 0, value INTEGER DEFAULT 0);
    CREATE TABLE writes (key TEXT, token INTEGER, value INTEGER);
    CREATE TRIGGER log AFTER UPDATE OF value ON counters BEGIN
        INSERT INTO writes VALUES (new.key, new.token, new.value);
    END;
"""


def connect(folder):
    # A worker may be stopped in the middle of a write, and the others must outwait that.
    db = sqlite3.connect(folder / "fenced.db", timeout=50, isolation_level=None, check_same_thread=False)
    db.execute("PRAGMA synchronous = OFF")
    return contextlib.closing(db)


def create(folder):
    with connect(folder) as db:
        db.executescript(_SCHEMA)
        db.executemany("INSERT INTO counters (key) VALUES (?)", [[key] for key in KEYS])


def read(db, key, token):
    """Store the token and return the value, or `None` if a later holder has been here."""
    query = "UPDATE counters SET token = :token WHERE key = :key AND token <= :token RETURNING value"
    rows = db.execute(query, {"key": key, "token": token}).fetchall()
    return rows[0][0] if rows else None


def write(db, key, token, value):
    query = "UPDATE counters SET token = :token, value = :value WHERE key = :key AND token <= :token"
    return db.execute(query, {"key": key, "token": token, "value": value}).rowcount == 1


def accepted_writes(folder):
    with connect(folder) as db:
        return db.execute("SELECT key, token, value FROM writes ORDER BY rowid").fetchall()
