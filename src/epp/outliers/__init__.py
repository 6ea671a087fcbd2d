"""Keeps requests away from endpoints that fail more than their peers, and finds out when they recover.

An endpoint that fails fast has no queue and nothing in flight, so every measure of load would favour it.
Such an outlier is *avoided* by the group of requests that it fails (see `error_rates`), but for one probe now
and then. If it serves nobody while its peers do, it is *ejected*, which holds for all requests.

`attempts` follows each request to its result, and `detector` judges the endpoints by those results. The router
knows the detector only as a `core.candidates.Outliers`.
"""
