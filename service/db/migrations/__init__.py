"""The database's migrations, applied at start. One that has been released is never edited."""
