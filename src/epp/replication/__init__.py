"""Lets several active replicas route as one, by telling each other what they book.

`outbox` turns this replica's bookings into events, and `mirror` turns other replicas' events into bookings.
`sharing` carries both through a stream in `valkey`. Events can be lost, so with each heartbeat a replica
also writes a snapshot of its open bookings, against which the others reconcile theirs. `messages` is the
wire format, and `codec` fills it from requests and from plugins that have the role `Replicated`.
"""
