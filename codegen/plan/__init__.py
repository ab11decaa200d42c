"""A schedule for each sketch, and the layouts, weight packing and arena that follow."""
