"""`epp bench`: sends a workload over HTTP and measures what comes back."""
