"""Output for a terminal. Each renderer yields lines, and `terminal.write` prints them."""
