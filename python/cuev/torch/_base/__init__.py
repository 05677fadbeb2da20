"""Small tools that know nothing of batches: interrupts, host copies, GPUs, and other libraries' private calls."""
