"""What an engine says of its prefix cache, in one form for all engines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal


@dataclass(slots=True)
class KvEvent:
    """One change to an endpoint's prefix cache. It holds no tokens.

    `stored`, `removed`   One copy of each of these blocks entered or left the tier.
    `cleared`             The tier is empty. With no tier, all are: the engine restarted.
    `lost`                Events were missed, so what earlier ones said may no longer hold.
    """

    kind: Literal["stored", "removed", "cleared", "lost"]
    tier: str = ""
    """`gpu` for the engine's own KV cache, `cpu` for host memory, and `storage` for any other."""
    hashes: Sequence[int | bytes] = ()
    """The engine's names for the blocks. In a store on the `gpu`, each block follows the one before."""
    parent: int | bytes | None = None
    """The block before the first. None at the start of a prompt."""
    block_tokens: int = 0
    """Zero if the engine does not say."""
    session: int = 0
    """The `Request.kv_session` of the request that stored them. Zero if the engine does not say."""
