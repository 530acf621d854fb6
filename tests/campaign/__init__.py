"""Injects seeded faults into real jobs, and judges each job by its final weights."""
