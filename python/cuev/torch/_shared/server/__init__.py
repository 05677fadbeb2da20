"""The server of a shared loader. Start with `serve`, which sends through a `broadcaster` to its `trainers`."""
