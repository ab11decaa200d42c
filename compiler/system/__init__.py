"""Files, processes and memory, with failures turned into messages."""
