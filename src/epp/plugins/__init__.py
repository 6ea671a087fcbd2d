"""The built-in plugins. Each imports only `epp.plugin` and its siblings."""
