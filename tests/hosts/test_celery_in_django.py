"""`UniqueTask` has what Celery gives its default task class in a Django project."""

import subprocess
import sys

PROGRAM = """
from celery import Celery
from django.conf import settings
from django.db import transaction

from keyedlock.blocking import UniqueJobs
from keyedlock.celery import UniqueTask

settings.configure(DATABASES={"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}})
app = Celery(broker="memory://")


@app.task(base=UniqueTask, unique=UniqueJobs())
def report(account):
    pass


def queued():
    with app.connection() as connection:
        return connection.SimpleQueue("celery").qsize()


with transaction.atomic():
    report.delay_on_commit(1)
    report.delay_on_commit(1)
    report.apply_async_on_commit([2], countdown=5)
    print(queued())
print(queued())
"""


def test_a_job_is_claimed_and_published_at_the_commit():
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60, check=False
    )
    assert done.stdout.split() == ["0", "2"], done.stderr
