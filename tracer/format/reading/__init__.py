"""Reads one process's trace, from a finished file or from the segments of a live process.

reader       `TraceFile`, the way in: events, readings and notes as plain records
tables       the rows of each table, wherever they are stored
texts        the texts and JSON that rows refer to by number
validation   checks that JSON against json_schemas, so that a crafted file is refused
digests      compact summaries of readings, for questions that are asked in every step
commits      which rows of a segment have been committed
salvage      cuts a damaged trace off before its first damage
block_cache  the blocks of rows that were read last
"""
