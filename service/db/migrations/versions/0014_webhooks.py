"""Tenants' webhooks, their notifications, and the hosts that those may go to."""

import sqlalchemy as sa
from alembic import op

revision = "0014"
down_revision = "0013"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.add_column("cluster", sa.Column("webhook_hosts", sa.Text(), nullable=False, server_default="[]"))
    op.create_table(
        "webhooks",
        sa.Column("id", _SERIAL, nullable=False),
        sa.Column(
            "tenant", sa.Text(), sa.ForeignKey("tenants.name", name="fk_webhooks_tenant"), nullable=False
        ),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("host", sa.Text(), nullable=False),
        sa.Column("sealed_url", sa.Text(), nullable=False),
        sa.Column("sealed_secret", sa.Text(), nullable=False),
        sa.Column("format", sa.Text(), nullable=False),
        sa.Column("kinds", sa.Text(), nullable=False),
        sa.Column("long_wait_s", sa.BigInteger(), nullable=False),
        sa.Column("waits_told_until", sa.Double(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("created_by", sa.Text(), nullable=False),
        sa.Column("created_at", sa.Double(), nullable=False),
        sa.PrimaryKeyConstraint("id", name="pk_webhooks"),
        sa.UniqueConstraint("tenant", "name", name="uq_webhooks_tenant_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "notifications",
        sa.Column("number", _SERIAL, nullable=False),
        sa.Column("id", sa.Text(), nullable=False),
        sa.Column("webhook_id", sa.BigInteger(), nullable=False),
        sa.Column("at", sa.Double(), nullable=False),
        sa.Column("kind", sa.Text(), nullable=False),
        sa.Column("job", sa.Text()),
        sa.Column("search", sa.Text()),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("owner", sa.Text()),
        sa.Column("state", sa.Text()),
        sa.Column("reason", sa.Text(), nullable=False),
        sa.Column("error", sa.Text()),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("tries", sa.BigInteger(), nullable=False),
        sa.Column("last_try_at", sa.Double()),
        sa.Column("next_try_at", sa.Double()),
        sa.Column("last_error", sa.Text()),
        sa.PrimaryKeyConstraint("number", name="pk_notifications"),
        sqlite_autoincrement=True,
    )
    for columns in (["at"], ["webhook_id", "number"], ["next_try_at", "webhook_id"]):
        op.create_index(f"ix_notifications_{'_'.join(columns)}", "notifications", columns)
