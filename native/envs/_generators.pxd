# Draws from NumPy's own generators, so that a seed gives the episodes that it gives in Python.

from cpython.pycapsule cimport PyCapsule_GetPointer
from numpy.random cimport bitgen_t


cdef inline bitgen_t* generator_of(list generators, Py_ssize_t env) except NULL:
    """Returns the C side of one environment's bit generator."""
    if env >= len(generators):
        raise IndexError(f"environment {env} has not been seeded")
    return <bitgen_t*>PyCapsule_GetPointer(generators[env].capsule, "BitGenerator")


cdef inline double uniform(bitgen_t* generator, double low, double high) noexcept:
    return low + (high - low) * generator.next_double(generator.state)
