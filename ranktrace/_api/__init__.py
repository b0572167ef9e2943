"""The public functions and classes that read runs. `ranktrace` imports each on first use."""
