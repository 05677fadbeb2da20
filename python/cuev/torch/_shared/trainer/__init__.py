"""A trainer of a shared loader. Start with `shared_loader`, which has one `connection`, and a `loop` for each epoch."""
