"""Keeps tokens and passwords out of traces. docs/sharing.md says what is covered.

credentials     finds secrets in a text, by their shape or by the name that they are given
redaction       replaces secrets with placeholders, and puts them back
config_values   finds the keys and values in a YAML, JSON or TOML file
config_secrets  redacts such a configuration file
config_changes  compares two redacted versions of one
seeds           hides the seeds of a trace that is shared
"""
