"""Writes TIR, and has TVM compile it. Only this folder imports TVM."""
