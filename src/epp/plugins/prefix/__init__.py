"""Upstream's cache plugins: the producers that say what each endpoint holds, and the plugins that read them."""
