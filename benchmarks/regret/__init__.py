"""A seeded search for the cases in which the default policy trails simple rules most."""
