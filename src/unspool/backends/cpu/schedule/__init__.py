"""Scheduling: how each loop runs. Start at `choices`; the others answer its questions."""
