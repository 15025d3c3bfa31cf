from pathlib import Path

from keyedlock._primitives.primitive import factory_of
from tests.support.waiting import eventually


def restore_version_1(server, schema):
    """Make the schema as the first release with PostgreSQL left it, with its data and its functions."""
    server.sql(Path(__file__).with_name("format_v1.sql").read_text().replace("format_v1", schema))


async def until_listening(primitive):
    """Wait until the primitive's backend has heard its own echo."""
    listeners = factory_of(primitive).backend._links.get().connection_state.transport._listeners
    await eventually(lambda: any(each._is_live for each in listeners.values()))
