"""The commands that talk to a server. They use `shoal.client`, and run with the light client's packages."""
