"""What a report says, in plain strings and records that each output format lays out in its way.

formatting       numbers, bounded texts and tables, and commands to suggest
source           file locations, and excerpts of the user's source
events           a few words on one recorded call
run              a run's summary, facts and layout, and where its ranks stopped
replay           what a kept replay says of itself, and the ops around its fault
findings         the headline of a check, and a card for each finding
attempts         the same for a run with several attempts
rule_coverage    which rules were applied to what, and which were skipped
comparison       a sentence on a divergence
side_by_side     a run beside a good one
tensor_history   every reading of one tensor
"""
