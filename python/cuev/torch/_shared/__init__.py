"""The shared loader: one `server` process loads for several `trainer` processes. Start with `protocol`."""
