"""Messages as engines send them."""

import msgspec


def stored(hashes, parent=None, medium="GPU", **fields):
    tokens = [70_000] * 16 * len(hashes) if medium == "GPU" else []
    event = {"type": "BlockStored", "block_hashes": list(hashes), "parent_block_hash": parent}
    return event | {"token_ids": tokens, "block_size": 16, "lora_id": None, "medium": medium} | fields


def removed(*hashes, medium="GPU", **fields):
    return {"type": "BlockRemoved", "block_hashes": hashes, "medium": medium} | fields


CLEARED = {"type": "AllBlocksCleared"}


def as_array(event):
    """The older encoding. The functions above give the fields in their order."""
    return list(event.values())


def payload(*events, rank=0):
    return msgspec.msgpack.encode([1.5, events, rank])


def frames(sequence, *events, topic=b"", rank=0):
    return [topic, sequence.to_bytes(8), payload(*events, rank=rank)]
