"""Checks `epp calibrate` and `epp plan` on servers whose figures they are not told."""
