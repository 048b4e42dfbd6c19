"""Who submitted each job and search, and a tenant's terms for its users."""

import sqlalchemy as sa
from alembic import op

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    for name in ("user_ceiling", "user_shares"):
        op.add_column("tenants", sa.Column(name, sa.Text(), nullable=False, server_default="{}"))
    op.add_column("tenants", sa.Column("max_priority", sa.BigInteger()))

    for table, action in (("searches", "search.submit"), ("jobs", "job.submit")):
        op.add_column(table, sa.Column("owner", sa.Text()))
        actor = f"SELECT min(actor) FROM audit_entries WHERE target = {table}.id AND action = '{action}'"
        op.execute(f"UPDATE {table} SET owner = ({actor})")
    of_search = "SELECT s.owner FROM trials JOIN searches s ON s.id = search_id WHERE job_id = jobs.id"
    op.execute(f"UPDATE jobs SET owner = ({of_search}) WHERE owner IS NULL")
