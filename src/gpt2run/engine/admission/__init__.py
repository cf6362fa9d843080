"""Decides whether a job may enter, from what steps cost and a simulation of what follows."""
