"""The kernels that a GPU would run, counted without one, against a model of an H100."""
