"""Code that Numba compiles for the user's processor. It works on raw addresses and allocates nothing."""
