"""Holds lossy variants to the user's score, and finds the layers that must stay wide for it."""
