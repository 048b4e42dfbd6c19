"""A job's output folder on a node, and its copy in storage.

It may use `stores` and `shoal.protocol`.
"""

from shoal.storage.output_folder.folder import OutputFolder

__all__ = ["OutputFolder"]
