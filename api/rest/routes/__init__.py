"""Thin routers over the plain functions of `shoal.service`."""
