"""How many workers each job may have (`fair_share`), whether they fit (`capacity`), and where (`placement`).

`shapes` says how a sharded block lies on nodes. The package may use the snapshot, the plan and resources.
"""
