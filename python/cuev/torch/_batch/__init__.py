"""A batch's way through a channel's slot, for both loaders.

`packing` splits it into byte ranges and a skeleton, `slot_format` says how those lie in a slot, and `copiers` copy
them out to the trainer's device.
"""
