"""The packages that a conversion needs, which are set up in the cache folder where they are missing."""
