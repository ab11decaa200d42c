"""Sketches, and the rules and analyses that say which components can be one kernel."""
