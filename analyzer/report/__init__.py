"""Text, JSON and HTML. These render and never judge."""
