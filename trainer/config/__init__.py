"""Reads gin configs, checks them, and builds a Trainer from them. No other package imports gin."""
