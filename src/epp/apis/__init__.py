"""The HTTP APIs of model servers. `table` lists them, `parse` reads requests and `response` reads responses."""
