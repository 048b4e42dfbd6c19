"""The database: its tables and migrations, transactions, paging, and the leader's lease.

It is the lowest layer, and uses nothing else of the service.
"""
