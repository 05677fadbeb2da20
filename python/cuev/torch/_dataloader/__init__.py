"""The drop-in for PyTorch's DataLoader. Start with `loader`, which makes one of the two iterators for each epoch."""
