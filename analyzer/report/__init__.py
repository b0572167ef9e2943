"""Renders runs, findings and diffs for people and for tools. Nothing here judges a run.

content/     what the formats have in common: sentences, tables and source excerpts
text/        the terminal's output, with one file for each view
json         `--format json`
junit        `trace check --format junit`
markdown     `trace report --format markdown`
html/        `trace report`: one self-contained page
rules_page   docs/rules.md, from the rules' docstrings
"""
