"""Where uploads, checkpoints and outputs are kept, and in what form.

It may use `shoal.protocol`, and neither torch nor Ray.
"""
