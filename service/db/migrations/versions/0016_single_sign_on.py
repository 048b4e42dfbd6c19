"""Users' accounts at an identity provider, the roles that their groups give, and tokens that rest on them."""

import sqlalchemy as sa
from alembic import op

revision = "0016"
down_revision = "0015"


def upgrade() -> None:
    op.add_column("tokens", sa.Column("is_sso", sa.Boolean(), nullable=False, server_default=sa.false()))
    op.add_column("tokens", sa.Column("sponsor", sa.Text()))
    op.create_table(
        "accounts",
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("issuer", sa.Text(), nullable=False),
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("cluster_admin", sa.Boolean(), nullable=False),
        sa.Column("valid_until", sa.Double(), nullable=False),
        sa.Column("sealed_refresh_token", sa.Text()),
        sa.Column("recheck_at", sa.Double(), nullable=False),
        sa.ForeignKeyConstraint(["user"], ["users.name"], name=op.f("fk_accounts_user"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("user", name=op.f("pk_accounts")),
        sa.UniqueConstraint("issuer", "subject", name=op.f("uq_accounts_issuer_subject")),
    )
    op.create_table(
        "group_roles",
        sa.Column("user", sa.Text(), nullable=False),
        sa.Column("tenant", sa.Text(), nullable=False),
        sa.Column("role", sa.String(16), nullable=False),
        sa.ForeignKeyConstraint(
            ["user"], ["accounts.user"], name=op.f("fk_group_roles_user"), ondelete="CASCADE"
        ),
        sa.ForeignKeyConstraint(["tenant"], ["tenants.name"], name=op.f("fk_group_roles_tenant")),
        sa.PrimaryKeyConstraint("user", "tenant", name=op.f("pk_group_roles")),
    )
