"""How many workers each job may have (`fair_share`), whether they fit (`capacity`), and where (`placement`).

It may use the snapshot, the plan and resources.
"""
