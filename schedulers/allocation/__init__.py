"""Who may have how many workers, whether they fit, and on which nodes they go.

It may use the snapshot, the plan and resources.
"""
