"""Subscribes to the KV events of vLLM and SGLang, and passes them to observers as `Observer.kv_events`.

    wire         Decodes a message, in either encoding.
    feed         One endpoint's sequence of messages, and whether it can be relied on.
    sockets      ZeroMQ. It is imported with the first socket.
    reader       Reads the sockets within a budget.
    subscriber   Finds each endpoint's port, and marks its requests.

A message holds a user's token ids and cache salt. Neither is decoded, and no part of one is logged or kept.
"""
