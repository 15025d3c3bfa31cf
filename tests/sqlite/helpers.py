from pathlib import Path

from keyedlock._primitives.primitive import factory_of
from tests.support.waiting import eventually


def pipes_beside(path):
    return list(Path(f"{path}-peers").glob("*"))


async def until_listening(primitive):
    listeners = factory_of(primitive).backend._links.get().connection_state.transport._listeners
    await eventually(lambda: any(each._is_live for each in listeners.values()))
