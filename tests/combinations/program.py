"""A program as plain data. It prints as the Python that makes it."""

from dataclasses import MISSING, dataclass, fields

GLOBAL_KEY = "*"

spec = dataclass(frozen=True, repr=False)


class Spec:
    def __repr__(self):
        values = ((field, getattr(self, field.name)) for field in fields(self))
        arguments = (
            repr(value) if field.default is MISSING else f"{field.name}={value!r}"
            for field, value in values
            if value != field.default
        )
        return f"{type(self).__name__}({', '.join(arguments)})"


@spec
class Rate(Spec):
    kind: str  # "Window" or "Bucket".
    n: int
    per: float
    burst: int = 1
    per_call: bool = False


# Too large to bind and too long to forget, so what is gone from it at the end is all that was charged.
METER = Rate("Window", 100_000, 86_400)


@spec
class Server(Spec):
    """The arguments of a `FlakyBackend`."""

    name: str
    delay: float = 0
    is_minimal: bool = False
    has_own_error: bool = False


@spec
class Hook(Spec):
    """An `on_event` that takes `step` at the event of that kind with that index."""

    kind: str
    index: int
    step: Spec


@spec
class Primitive(Spec):
    id: str
    kind: str  # The name of the class.
    slots: int | None = None
    rates: tuple[Rate, ...] = ()
    is_metered: bool = False
    is_live: bool = False  # Its limits come from functions, which follow `Scale`.
    backend: str | None = None  # "shared", or the name of a `Server`.
    twin_of: str | None = None  # It has that primitive's name, as if it were in another process.
    within: str | None = None
    passes_key_on: bool = False  # It takes the same key of the outer, in place of GLOBAL.
    share: int = 1
    fallback: str | None = None
    reentrant: bool = False
    max_hold: float | None = None
    max_waiters: int | None = None
    hooks: tuple[Hook, ...] = ()

    @property
    def name(self):
        return self.twin_of or self.id

    @property
    def is_lock(self):
        return self.kind in ("KeyedLock", "ReadWriteLock")


@spec
class Request(Spec):
    """Ask in the way of `how`, take the steps of `body`, and release."""

    how: str  # "block", or the name of a method.
    on: str
    keys: str  # One letter for each key.
    body: tuple[Spec, ...] = ()
    weight: int | None = None
    cost: int | None = None
    priority: int | None = None
    timeout: float | None = None
    on_lost: str | None = None
    outer_key: str | None = None
    cleanup: float = 0  # How long the work goes on after it is cancelled.
    fails: bool = False
    successors: int = 0  # A submitted job ends by submitting itself again, so many times over.
    enqueues: bool = False  # It is submitted through `enqueue`, if it is a task's own step.


@spec
class Sleep(Spec):
    seconds: float
    turns: int = 0


@spec
class Cancel(Spec):
    """Cancel an unfinished request, counted from the oldest. `None` is the one that an event is about."""

    index: int | None


@spec
class Drain(Spec):
    how: str  # "wait_all" or "aclose".
    on: str
    timeout: float | None = None


@spec
class Scale(Spec):
    """Have a live primitive's functions multiply its slots and amounts by `factor`."""

    on: str
    factor: int
    refresh: bool = False


@spec
class Outage(Spec):
    server: str
    seconds: float


@spec
class Evict(Spec):
    """Have a server take away one of its holds, counted from the oldest."""

    server: str
    index: int


@dataclass(frozen=True)
class Program:
    servers: tuple[Server, ...] = ()
    primitives: tuple[Primitive, ...] = ()  # Each comes after its outer and its fallback.
    tasks: tuple[tuple[Spec, ...], ...] = ()

    def __repr__(self):
        lines = ["Program("]
        for field in fields(self):
            if items := getattr(self, field.name):
                lines += [f"    {field.name}=(", *(f"        {item!r}," for item in items), "    ),"]
        return "\n".join([*lines, ")"])

    def primitive(self, id):
        return {each.id: each for each in self.primitives}[id]

    def server(self, primitive):
        return next((each for each in self.servers if each.name == primitive.backend), None)

    def chain(self, id):
        """Return the primitive and all that it is within, innermost first."""
        primitive = self.primitive(id)
        return [primitive, *(self.chain(primitive.within) if primitive.within else ())]

    def levels(self, request):
        """Return each (primitive, key) that a request takes, innermost first."""
        levels, keys, outer_key = [], request.keys, request.outer_key
        for primitive in self.chain(request.on):
            levels += [(primitive, key) for key in keys]
            keys, outer_key = outer_key or (keys if primitive.passes_key_on else GLOBAL_KEY), None
        return levels
