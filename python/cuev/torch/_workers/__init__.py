"""A DataLoader's worker processes.

In the trainer, a `pool.WorkerPool` has a `worker.Worker` for each, which reads batches through a `receiver`. The
process itself runs `worker_main`, which writes them through a `sender`. `protocol` describes what passes between them.
"""
