"""The life of a served model, as a state machine. `slot.py` runs it.

There is one way into memory, whatever the cause: a LOAD reads the model's files, starts a worker on them, and only
then puts it in the place of any worker that the model had. So a request never meets half of a new model, and a change
that does not load loses nothing.
"""

from enum import Enum, auto


class State(Enum):
    UNLOADED = auto()  # its next request loads it
    LOADING = auto()
    READY = auto()
    RELOADING = auto()  # the old worker answers meanwhile
    DOWN = auto()  # its worker has died, and a restart is due
    RESTARTING = auto()
    FAILED = auto()  # it did not load, and another try is due
    RETRYING = auto()
    CLOSED = auto()

    @property
    def is_loading(self) -> bool:
        return Event.LOADED in TRANSITIONS[self]

    @property
    def is_down(self) -> bool:
        return self in (State.DOWN, State.RESTARTING)

    @property
    def has_failed(self) -> bool:
        return self in (State.FAILED, State.RETRYING)


class Event(Enum):
    LOAD = auto()  # for a request, a change of its files or settings, or the end of a back-off
    LOADED = auto()
    LOAD_FAILED = auto()
    CHANGE_FAILED = auto()  # new settings did not load, and the ones that did stay
    CRASH = auto()  # the worker exited or hung, or its weights were overwritten
    UNLOAD = auto()  # it is idle, or makes room for another


# Any state but CLOSED can also be closed, when the model leaves the catalog or the server stops.
TRANSITIONS: dict[State, dict[Event, State]] = {
    State.UNLOADED: {Event.LOAD: State.LOADING},
    State.LOADING: {Event.LOADED: State.READY, Event.LOAD_FAILED: State.FAILED, Event.CHANGE_FAILED: State.UNLOADED},
    State.READY: {Event.LOAD: State.RELOADING, Event.CRASH: State.DOWN, Event.UNLOAD: State.UNLOADED},
    State.RELOADING: {
        Event.LOADED: State.READY,
        Event.LOAD_FAILED: State.READY,
        Event.CHANGE_FAILED: State.READY,
        Event.CRASH: State.RESTARTING,
    },
    State.DOWN: {Event.LOAD: State.RESTARTING, Event.UNLOAD: State.UNLOADED},
    State.RESTARTING: {Event.LOADED: State.READY, Event.LOAD_FAILED: State.DOWN, Event.CHANGE_FAILED: State.DOWN},
    State.FAILED: {Event.LOAD: State.RETRYING, Event.UNLOAD: State.UNLOADED},
    State.RETRYING: {Event.LOADED: State.READY, Event.LOAD_FAILED: State.FAILED, Event.CHANGE_FAILED: State.FAILED},
    State.CLOSED: {},
}


class Backoff:
    """The pause before the next LOAD, which doubles for as long as loads fail or workers die young."""

    # The first and the longest pause, in seconds. A load can fail for a passing reason, such as a late driver.
    AFTER_A_CRASH, AFTER_A_FAILED_LOAD = (0.5, 60.0), (10.0, 600.0)
    HEALTHY_SECONDS = 60  # a worker that has lived this long did not die young

    def __init__(self) -> None:
        self.failures = 0

    def next_pause(self, state: State) -> float:
        first, longest = self.AFTER_A_CRASH if state.is_down else self.AFTER_A_FAILED_LOAD
        self.failures += 1
        return min(first * 2.0 ** min(self.failures - 1, 16), longest)
