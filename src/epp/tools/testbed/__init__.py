"""Real processes on loopback: simulated model servers, Envoy and the picker."""
