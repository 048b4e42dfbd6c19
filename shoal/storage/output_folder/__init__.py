"""A job's output folder on a node, and its copy in storage."""

from shoal.storage.output_folder.folder import OutputFolder

__all__ = ["OutputFolder"]
