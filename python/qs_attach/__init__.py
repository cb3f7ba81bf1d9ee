"""Reads a qs node from another process on its host, through the node's own memory.

    with qs_attach.Reader("unix:/run/qs/attach.sock") as reader:
        value = reader.get("greeting")

None and KeyError always mean that the key is absent. A read that fails raises an Error.
"""

import typing

from qs_attach._reader import Reader

__all__ = [
    "ClosedError",
    "DamagedError",
    "DeniedError",
    "Error",
    "ExhaustedError",
    "InvalidError",
    "Position",
    "Reader",
    "StaleError",
    "TimedOutError",
    "UnavailableError",
    "WouldBlockError",
]


class Position(typing.NamedTuple):
    """How far the node has come."""

    generation: int
    # Every write up to here is readable. The name hides a method of tuple, which mypy reports.
    index: int  # type: ignore[assignment]
    # The data has every write that the root had acknowledged this many seconds ago. It is math.inf
    # if that is unknown.
    age: float
    ready: bool  # The node has caught up once, so it serves reads.
    in_memory: bool  # False if this process cannot use the node's memory, and asks for every key.


class Error(Exception):
    """A call failed. It never means that a key is absent."""


class TimedOutError(Error, TimeoutError):
    """The node is away, frozen or waiting for its replicas, or has not reached the index."""


class StaleError(Error):
    """The data may be older than max_age."""


class UnavailableError(Error):
    """No node is listening, or it cannot answer now, as before it has first caught up."""


class WouldBlockError(Error):
    """Only from try_get: the node must be asked."""


class InvalidError(Error, ValueError):
    """An argument is wrong or beyond a limit, or there is no such database."""


class DeniedError(Error):
    """This user may not connect to the socket."""


class DamagedError(Error):
    """The mapping, a reply or the node's files are damaged."""


class ExhaustedError(Error):
    """Memory, descriptors or one of the node's limits ran out."""


class ClosedError(Error):
    """The reader has been closed."""
