"""The ranks of a run: how they connect, which groups they form, and how they notice a failure."""
