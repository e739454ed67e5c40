"""The checks of a conversion: `reference` runs the source on the `samples`, and `compare` runs the result on them."""
