import pytest

from tests.support.postgres_servers import PostgresServer


@pytest.fixture
def own_postgres():
    with PostgresServer() as server:
        yield server


@pytest.fixture
def role_url(postgres, schema):
    """The URL of a role, named as the schema is, that has no rights."""
    postgres.sql(f"CREATE ROLE {schema} LOGIN")
    return postgres.url.replace("//postgres@", f"//{schema}@")


@pytest.fixture
def store_kind():
    return "postgres"
