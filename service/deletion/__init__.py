"""Deleting jobs and searches. A request or a tenant's age rule marks one, and the leader then purges it.

Of the service's folders, it may use `jobs`, `history`, `tenants`, `artifacts`, `notifications`,
`identity` and `db`.
"""
