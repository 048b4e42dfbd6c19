"""Blocks whose workers each hold a part of the model: FSDP2, tensor parallelism and pipelines."""
