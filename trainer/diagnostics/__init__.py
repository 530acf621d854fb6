"""Warnings about a run that works, but whose data or result looks wrong."""
