"""The exceptions that commands print as one line, without a traceback."""


class TraceError(Exception):
    """The job cannot be done. The message is one line, for the user, and names the cause."""


class Unreadable(TraceError):
    """One file of a run is damaged, gone or refused. The others may be fine."""
