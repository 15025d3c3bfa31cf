"""A queue of long commands that the replicas of a service share."""

from keyedlock.commands._command import RUNNING, Command, CommandFailed, CommandInfo
from keyedlock.commands._queue import CommandQueue

__all__ = ["RUNNING", "Command", "CommandFailed", "CommandInfo", "CommandQueue"]
