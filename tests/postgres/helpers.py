from keyedlock._primitives.primitive import factory_of
from tests.support.waiting import eventually


async def until_listening(primitive):
    """Wait until the primitive's backend has heard its own echo."""
    listeners = factory_of(primitive).backend._links.get().road.wire._listeners
    await eventually(lambda: any(each._is_live for each in listeners.values()))
