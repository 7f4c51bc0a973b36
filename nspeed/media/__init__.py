"""Reads sound and pictures, and turns them into the rows that encoders take."""
