class TraceError(Exception):
    """The job cannot be done. The message is one line, for the user, and names the cause."""
