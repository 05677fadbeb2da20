"""Saving a loader's place in an epoch, and going on from there. Start with `state`, which describes what is saved."""
