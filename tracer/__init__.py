"""Everything that runs inside training, and the trace format. Private to ranktrace."""
