"""`Shards` and other streams: finding their files, and reading samples from them by position."""
