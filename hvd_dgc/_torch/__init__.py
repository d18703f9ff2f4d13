"""Everything for torch that does not need Horovod."""
