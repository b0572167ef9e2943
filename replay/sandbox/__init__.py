"""Run a command so that its writes appear to succeed but never reach the user's files."""
