"""Deciding how each loop runs. Start at `plan`; the others answer its questions."""
