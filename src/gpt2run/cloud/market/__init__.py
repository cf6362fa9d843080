"""The machines and cards that can be rented, and their dated prices."""
