"""A real Apache Kafka broker: one KRaft node on loopback, from the jars on Maven Central.

`python -m tests.support.kafka_broker` fetches it ahead of the tests. With `--serve`, it also runs one.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.children import Process
from tests.support.fetch import cached, program

VERSION = "4.1.0"

# Without a binding for SLF4J, the broker would log nothing: neither that it is up, nor why it is not.
_POM = f"""<project>
  <modelVersion>4.0.0</modelVersion>
  <groupId>keyedlock</groupId><artifactId>test-broker</artifactId><version>1</version>
  <dependencies><dependency>
    <groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{VERSION}</version>
  </dependency><dependency>
    <groupId>org.slf4j</groupId><artifactId>slf4j-simple</artifactId><version>1.7.36</version>
  </dependency></dependencies>
</project>"""

_SETTINGS = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{controller_port}
controller.listener.names=CONTROLLER
listeners=PLAINTEXT://127.0.0.1:{port},CONTROLLER://127.0.0.1:{controller_port}
advertised.listeners=PLAINTEXT://127.0.0.1:{port}
log.dirs={folder}/data
log.index.size.max.bytes=65536
log.cleaner.enable=false
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
group.initial.rebalance.delay.ms=0
group.min.session.timeout.ms=500
group.consumer.heartbeat.interval.ms=200
group.consumer.min.heartbeat.interval.ms=200
group.consumer.session.timeout.ms=10000
group.consumer.min.session.timeout.ms=500
{more}
"""


def java():
    return program("java", "openjdk >=17")


def jars():
    """Return the folder of the broker's jars, downloading them the first time."""

    def download(folder):
        (folder / "pom.xml").write_text(_POM)
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
        command = [program("mvn", "maven"), "-B", "-q", goal, "-DincludeScope=runtime", "-DoutputDirectory=."]
        # Maven looks for java on PATH, where conda-forge's is not.
        env = {**os.environ, "PATH": f"{java().parent}{os.pathsep}{os.environ['PATH']}"}
        _run([*command, f"-Dmaven.repo.local={folder}/repository"], cwd=folder, env=env)

    return cached(f"kafka-{VERSION}", download)


class Broker:
    """Runs inside `with`, and keeps its data in `folder`. `more` has further lines of settings."""

    def __init__(self, folder, more=""):
        self._folder = Path(folder)
        self._port, controller_port = free_ports(2)
        self.bootstrap = f"127.0.0.1:{self._port}"
        self._settings = self._folder / "server.properties"
        self._settings.write_text(
            _SETTINGS.format(port=self._port, controller_port=controller_port, folder=self._folder, more=more)
        )
        self._java = [java(), "-Xmx512m", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-cp", f"{jars()}/*"]

    def __enter__(self):
        cluster = "a2V5ZWRsb2NrLXRlc3RzIQ"
        _run([*self._java, "kafka.tools.StorageTool", "format", "-t", cluster, "-c", self._settings])
        log = self._folder / "broker.log"
        with log.open("w") as output:
            self.process = Process(
                [*self._java, "kafka.Kafka", self._settings], stdout=output, stderr=output, cwd=self._folder
            )
        try:
            deadline = time.monotonic() + 100
            while "Kafka Server started" not in log.read_text():
                if not self.process.alive or time.monotonic() > deadline:
                    raise RuntimeError(f"Kafka did not start. It needs Java 17.\n{log.read_text()[-3000:]}")
                time.sleep(0.1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()


def _run(command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    if result.returncode:
        raise RuntimeError(f"{command} failed:\n{result.stdout[-3000:]}{result.stderr[-3000:]}")


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


if __name__ == "__main__":
    print(f"Kafka {VERSION} is in {jars()}", flush=True)
    if "--serve" in sys.argv:
        with tempfile.TemporaryDirectory() as folder, Broker(folder) as broker:
            print(f"KAFKA_BOOTSTRAP={broker.bootstrap}", flush=True)
            with contextlib.suppress(KeyboardInterrupt):
                broker.process.popen.wait()
