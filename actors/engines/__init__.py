"""The libraries that generate, behind one interface."""
