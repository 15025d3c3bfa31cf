from concurrent.futures import ThreadPoolExecutor

from django.db import connection, connections


def write(n=1):
    with connection.cursor() as cursor:
        cursor.execute("INSERT INTO notes VALUES (%s)", [n])


def elsewhere(function, *args):
    """Return what `function` gives in another thread, and so on another connection."""

    def call():
        try:
            return function(*args)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def committed():
    def count():
        with connection.cursor() as cursor:
            cursor.execute("SELECT count(*) FROM notes")
            return cursor.fetchone()[0]

    return elsewhere(count)


def is_held(lock, key="k"):
    return bool(lock.status(key).holders)
