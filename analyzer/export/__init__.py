"""A run for other tools: tables for pandas and DuckDB, and a timeline for Perfetto."""
