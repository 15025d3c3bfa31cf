"""The project's own tests, which both Django's runner and pytest-django run."""

from django.db import connection, transaction
from django.test import SimpleTestCase, TestCase, TransactionTestCase

from shop.models import Counter
from shop.urls import counters, logins


class Shared:
    def test_a_view_frees_its_key(self):
        counter = Counter.objects.create()
        for view in "guarded", "inside", "around", "queued":
            assert self.client.get(f"/{view}/{counter.pk}").status_code == 200
            assert not counters.active_keys

    def test_a_block_is_ordinary(self):
        with counters("k"):
            pass
        assert not counters.active_keys

    def test_atomic_keeps_the_key(self):
        for fails in False, True:
            with transaction.atomic():
                with transaction.atomic(), counters("k"), counters("k"):
                    pass
                transaction.set_rollback(fails)
                assert counters.active_keys == {"k"}
            assert not counters.active_keys

    def test_a_limit_starts_afresh_in_each_run(self):
        answers = [self.client.get(f"/login/{self.user}").status_code for _ in range(6)]
        assert answers == [200] * 5 + [429]

    def test_the_keys_are_in_the_test_database(self):
        with counters("k"), connection.cursor() as cursor:
            if connection.vendor == "postgresql":
                cursor.execute("SELECT current_database() FROM pg_namespace WHERE nspname = 'keyedlock'")
                assert cursor.fetchone()[0].startswith("test_")


class InATransaction(Shared, TestCase):
    user = 1


class InAnother(Shared, TestCase):
    user = 2


class WithCommits(Shared, TransactionTestCase):
    user = 3


class WithNoDatabase(SimpleTestCase):
    def test_a_limiter_works(self):
        with logins("k"):
            assert logins.usage("k").rates[0].remaining == 4
