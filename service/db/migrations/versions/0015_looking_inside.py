"""The host names of a block's nodes, what workers use, and requests for their stacks or to run a command."""

import sqlalchemy as sa
from alembic import op

revision = "0015"
down_revision = "0011"


def upgrade() -> None:
    op.add_column("assignments", sa.Column("hosts", sa.Text(), nullable=False, server_default="{}"))
