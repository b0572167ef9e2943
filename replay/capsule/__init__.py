"""One rank's step as a tape of tensor ops, in a file that runs without script, data or peers."""
