"""Holds a run against good runs: what the rules whose names end in `-changed` build on."""
