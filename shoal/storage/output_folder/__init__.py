"""A job's output folder and the other paths that it keeps on a node, and their copy in storage.

It may use `stores` and `shoal.protocol`.
"""

from shoal.storage.output_folder.folder import OutputFolder, keep_output

__all__ = ["OutputFolder", "keep_output"]
