"""Exports, and predicting from them."""
