"""`epp proxy`: the picker and Envoy as two supervised processes, for machines with no cluster."""
