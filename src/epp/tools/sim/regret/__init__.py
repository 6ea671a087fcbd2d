"""Seeded cases of engines, traffic and faults, on which the default policy is compared with simple rules."""
