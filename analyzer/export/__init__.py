"""Writes a run for other tools and other people: `trace export` and `trace pack`.

selection      the ranks and steps to export
schemas        the columns of each table
tables         the rows, as Arrow batches; the Python API's data frames come from here too
parquet        writes those tables to a folder
perfetto       writes a timeline for ui.perfetto.dev
packing        makes one archive of a run, to share
tensor_query   finds and loads one whole tensor, for `Run.tensor()`
"""
