"""The HTML report: one self-contained page about a run. docs/report.md describes it.

Python fills the Jinja templates in assets/ with the text, and embeds the plots' data as JSON. The
scripts in assets/ draw that data.

page        gathers all parts and writes the file; start here
curves      loss, learning rate and other metrics by step
distances   how far replicas, or two runs, are apart; `heatmap` has that for each tensor
series      a line of a chart, cut down to a bounded number of points
timelines   chooses the steps that get a timeline
lanes       one step's timeline, with a lane for each rank
bars        chooses and labels the calls in one lane
escaping    keeps a trace's text from acting as markup or script
"""
