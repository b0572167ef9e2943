"""Output for a terminal. Each renderer yields lines, and `terminal.write` prints them.

terminal         printing, and the building blocks: paragraphs, tables and source lines
findings         `trace check`, and the summary after `trace record`
comparison       `trace diff`
overview         `trace show`
step, folding    `trace show --step`
tensor_history   `trace show --tensor`
parameters       `trace show --parameters`
listing          `trace list`
packed           `trace pack`
rules            `trace rules`
"""
