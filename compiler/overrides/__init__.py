"""Plans, plug-ins and tuning logs: what overrules the compiler's own choices."""
