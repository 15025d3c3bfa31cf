"""Everything that checks keyedlock. Plain `nox` runs what CI runs; `nox -l` lists the rest."""

import os

import nox

nox.needs_version = ">=2025.2.9"
nox.options.error_on_missing_interpreters = True
nox.options.default_venv_backend = "uv|virtualenv"
nox.options.reuse_venv = "yes"

# With this set, each session would compile the standard library and keyedlock anew.
if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):
    os.environ["PYTHONPYCACHEPREFIX"] = os.path.abspath(".nox/bytecode")

PROJECT = nox.project.load_toml("pyproject.toml")
EVERYTHING = ".[redis,kafka,confluent,postgres,celery,django,httpx,sqlalchemy,otel,cli,testing]"
# Most tests wait for a server or a lease, so there can be more workers than cores.
PARALLEL = ("-n", "4", "--dist", "worksteal")
# These have sessions of their own, for what they need installed or running.
OWN_FOLDERS = "celery", "chaos", "django/slow", "hosts", "kafka", "package", "rabbitmq", "release", "saq"
# CI leaves out what is marked `slow`. These are slow only on PostgreSQL. `postgres_versions` has them.
SLOW_ON_POSTGRES = [
    "blocking/test_process.py",
    "limits/test_refunds.py",
    "limits/test_twins.py",
    "limits/test_usage.py",
    "locks/test_late_max_hold.py",
    "locks/test_outages.py",
    "locks/test_processes.py",
    "locks/test_rollbacks.py",
    "loops/test_lifecycle.py",
    "postgres/test_pgbouncer.py",
    "unique/test_processes.py",
]
OWN_SESSION = [f"--ignore=tests/{name}" for name in OWN_FOLDERS]


def marked(expression, *, with_postgres=False):
    """Select among the folders that have no session of their own. Importing tests/postgres needs psycopg."""
    return *OWN_SESSION, *(() if with_postgres else ["--ignore=tests/postgres"]), "-m", expression


def install(session, *groups, project=EVERYTHING, also=()):
    session.install("-e", project, *nox.project.dependency_groups(PROJECT, *groups), *also)


def pytest(session, *arguments, server="redis"):
    env = {"KEYEDLOCK_TEST_SERVER": server}
    session.run("python", "-m", "tests.support.fetch", env=env)
    session.run("pytest", "-q", *arguments, *session.posargs, env=env)


def pytest_on_postgres(session, *arguments, **env):
    install(session, "test", "guides")
    session.run("python", "-m", "tests.support.postgres_servers", env=env)
    session.run("pytest", "-q", *PARALLEL, *arguments, *session.posargs, env=env)


@nox.session
def lint(session):
    """Ruff on all code; mypy and the import rules on the source."""
    install(session, "lint")
    session.run("ruff", "check")
    session.run("ruff", "format", "--check")
    session.run("mypy")
    session.run("lint-imports")


@nox.session
def docs(session):
    """Build the manual, strictly, into site/."""
    install(session, "docs")
    session.run("mkdocs", "build", "--strict", env={"NO_MKDOCS_2_WARNING": "1"})


@nox.session
def tests(session):
    """The tests and the code in the docs, against a real Redis, Cluster and Sentinel."""
    install(session, "test", "guides")
    pytest(session, *PARALLEL, *marked("not (postgres or sqlite or slow)"))


@nox.session(default=False)
def slow(session):
    """What `tests` and `sqlite` leave out to be quick, such as failovers and a million holds on one file."""
    install(session, "test", "guides")
    pytest(session, *PARALLEL, *marked("(slow or sqlite) and not postgres"), "--timeout=900")


@nox.session
def sqlite(session):
    """What is particular to SQLite, with its contract and parity. `slow` runs every feature on it."""
    install(session, "test", "guides")
    pytest(session, *PARALLEL, "tests/sqlite", "-m", "not slow")


@nox.session
def postgres(session):
    """Every feature on a real PostgreSQL, and its contract, parity, faults and a failover."""
    left_out = [f"--ignore=tests/{path}" for path in SLOW_ON_POSTGRES]
    pytest_on_postgres(session, *marked("postgres and not slow", with_postgres=True), *left_out)


@nox.session(default=False)
@nox.parametrize("version", ["14", "18"], ids=["14", "18"])
def postgres_versions(session, version):
    """All of that on the oldest PostgreSQL, and on the newest under an old snapshot. It needs PgBouncer."""
    pytest_on_postgres(
        session,
        *marked("postgres", with_postgres=True),
        KEYEDLOCK_TEST_POSTGRES=version,
        KEYEDLOCK_TEST_OLD_SNAPSHOT="1" if version == "18" else "",
    )


@nox.session
def celery(session):
    """UniqueTask on a real Celery worker."""
    install(session, "test", "celery", project=".[redis,celery]")
    pytest(session, "-n", "3", "--dist", "loadfile", "tests/celery", "-m", "not slow")


@nox.session(default=False)
def celery_slow(session):
    """Every workflow on Celery's other pools and on the last release's worker, and long outages."""
    install(session, "test", "celery", project=".[redis,celery]", also=["gevent"])
    pytest(session, "-n", "2", "tests/celery/slow")


@nox.session(default=False)
@nox.parametrize("python, version", [("3.11", "5.2"), ("3.13", "6.0")], ids=["5.2", "6"])
def django(session, version):
    """keyedlock.django, with a real project under gunicorn, uvicorn and both test runners."""
    install(session, "test", "guides", "django", also=[f"django~={version}"])
    session.run("python", "-m", "tests.support.postgres_servers")
    session.run(
        "pytest", "-q", "-p", "no:django", "-n", "2", "--dist", "loadfile", "tests/django", *session.posargs
    )


@nox.session(default=False)
def commands_proof(session):
    """5,000 commands on 200 keys, with retries and delays, on three replicas that are killed at random."""
    install(session, "test")
    session.env["KEYEDLOCK_TEST_FULL"] = "1"
    pytest(session, "tests/commands/test_order_under_kills.py")


@nox.session
def kafka(session):
    """KeyedConsumer on both clients, against a real Kafka broker, which is fetched once."""
    install(session, "test")
    session.run("python", "-m", "tests.support.kafka_broker")
    session.run("pytest", "-q", *PARALLEL, "tests/kafka", "-m", "not slow", *session.posargs)


@nox.session(default=False)
def kafka_slow(session):
    """A million records past a hung one, and fleets under every rebalance protocol."""
    install(session, "test")
    session.run("python", "-m", "tests.support.kafka_broker")
    session.run("pytest", "-q", "tests/kafka", "-m", "slow", "--timeout=600", *session.posargs)


@nox.session(default=False)
def kafka_chaos(session):
    """Kafka consumers under faults. Arguments after `--` go to `python -m tests.chaos.kafka`."""
    install(session, "test")
    session.run("python", "-m", "tests.support.kafka_broker")
    session.run("python", "-m", "tests.chaos.kafka", *session.posargs)


@nox.session
def rabbitmq(session):
    """KeyedPool.stream and its guide, against a real RabbitMQ, which is fetched once."""
    install(session, "test", "rabbitmq")
    session.run("python", "-m", "tests.support.rabbitmq_server")
    session.run("pytest", "-q", "tests/rabbitmq", *session.posargs)


@nox.session
def saq(session):
    """Unique jobs on SAQ, and the contract on the redis-py 7 that SAQ needs."""
    install(session, "test", "saq", project=".[redis,testing]")
    pytest(session, *PARALLEL, "tests/saq", "tests/redis/test_contract.py")


@nox.session
def package(session):
    """Install the wheel, the sdist, a git URL and each extra alone, and use them outside the checkout."""
    install(session, "test", "package", project=".[redis]")
    pytest(session, *PARALLEL, "tests/package")


@nox.session(default=False)
def hosts(session):
    """Sync code under gunicorn, uWSGI, Celery, gevent and FastAPI. Building uWSGI needs a C compiler."""
    install(session, "test", "guides", "hosts")
    pytest(session, *PARALLEL, "tests/hosts")


@nox.session
def release(session):
    """The last release's processes beside ours on Redis and PostgreSQL, and the data that 0.1 stored."""
    install(session, "test")
    session.run("python", "-m", "tests.support.postgres_servers")
    pytest(session, *PARALLEL, "tests/release", "-m", "not slow")


@nox.session(default=False)
def release_slow(session):
    """Live limits, quotas, booked grants and prepaid credit, on keys that the last release uses too."""
    install(session, "test")
    session.run("python", "-m", "tests.support.postgres_servers")
    pytest(session, *PARALLEL, "tests/release", "-m", "slow")


@nox.session
def chaos(session):
    """A short seeded run under faults. Arguments after `--` go to `python -m tests.chaos`."""
    install(session, "test")
    session.run("python", "-m", "tests.support.fetch")
    session.run("python", "-m", "tests.support.postgres_servers")
    if not session.posargs:
        session.run("pytest", "-q", *PARALLEL, "tests/chaos")
    # The planted bugs run on a single Redis, and a fifth topology would take two cores a third round.
    others = [f"--topology={name}" for name in ("sentinel", "cluster", "postgres", "sqlite")]
    session.run("python", "-m", "tests.chaos", *(session.posargs or [*others, "--faults=16"]))


@nox.session(python=["3.12", "3.13", "3.14"], default=False)
def pythons(session):
    """The sessions `tests` and `sqlite` on newer Pythons, which add eager tasks."""
    tests(session)
    sqlite(session)


@nox.session(python="3.14t", default=False)
def free_threaded(session):
    """The `tests` session with no GIL. Redis must be on PATH, or have been fetched by another session."""
    # hiredis and aiokafka turn the GIL back on, and the other two have no free-threaded build.
    unfit = {"hiredis", "psycopg[binary]", "py-rattler"}
    needed = [each for each in nox.project.dependency_groups(PROJECT, "test", "guides") if each not in unfit]
    install(session, project=EVERYTHING.replace("kafka,", ""), also=needed)
    pytest(session, *PARALLEL, *marked("not (postgres or sqlite or slow)"))


@nox.session(default=False)
@nox.parametrize("server", ["redis-7.0", "valkey"], ids=["redis-7.0", "valkey"])
def servers(session, server):
    """The `tests` session on the other servers that we support in place of Redis."""
    install(session, "test", "guides")
    pytest(session, *PARALLEL, *marked("not (postgres or sqlite)"), server=server)


@nox.session(default=False)
def oldest(session):
    """The tests on the lowest version of each dependency that we declare."""
    extras = PROJECT["project"]["optional-dependencies"].values()
    declared = [*PROJECT["project"]["dependencies"], *(each for extra in extras for each in extra)]
    install(session, "test", "guides", also=[requirement.replace(">=", "==") for requirement in declared])
    pytest(session, *PARALLEL, *marked("not (postgres or sqlite or slow)"))
    session.run("python", "-m", "tests.support.kafka_broker")
    session.run("pytest", "-q", *PARALLEL, "tests/kafka", "--ignore=tests/kafka/slow")


@nox.session(default=False)
def bench(session):
    """Measure us beside our peers, and print a table of ratios."""
    install(session, "test", "bench")
    pytest(session, "benchmarks", "--ignore=benchmarks/saq", "--timeout=900", "--benchmark-quiet")


@nox.session(default=False)
def bench_saq(session):
    """Measure the command queue beside SAQ, which needs an older redis-py."""
    install(session, "test", "saq", also=["pytest-benchmark"])
    pytest(session, "benchmarks/saq", "--timeout=900", "--benchmark-quiet")


@nox.session(default=False)
def combinations_long(session):
    """50,000 random programs that mix the features. After `--`: `--programs N`, `--seed N`, `--eager`."""
    install(session, project=".")
    session.run("python", "-m", "tests.combinations", "--programs=50000", *session.posargs)
