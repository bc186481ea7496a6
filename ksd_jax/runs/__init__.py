"""The host loop of a long run, its results and their files."""
