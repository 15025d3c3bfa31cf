from django.apps import AppConfig
from django.db.models.signals import post_migrate


class Shop(AppConfig):
    name = "shop"

    def ready(self):
        post_migrate.connect(use_a_lock, sender=self)


def use_a_lock(**details):
    """As a data migration might. A parallel run then copies a database that keyedlock is connected to."""
    from shop.urls import counters

    with counters("migration"):
        pass
