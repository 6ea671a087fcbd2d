"""Upstream's approximate prefix index, and the plugins that read it."""
