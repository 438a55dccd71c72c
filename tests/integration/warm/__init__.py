"""Tests that share one Ray cluster and its actors' processes. A test that kills those belongs outside."""
