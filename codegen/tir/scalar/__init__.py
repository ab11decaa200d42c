"""Single elements and vectors of them in TIR: how they are stored, and the elementwise functions on them."""
