# The checks that every kernel makes before it touches an array's memory, and the arrays that kernels make.
# In a check, `name` is what an error calls the array, and `writes` requires it to be writeable.

cimport numpy as cnp
from libc.stdint cimport int64_t
from libc.string cimport memcpy

cdef extern from *:
    void prefetch "__builtin_prefetch"(const void*) noexcept nogil

cdef enum:  # the marks, as in native/__init__.py
    STEP = 0
    TERMINATED = 1
    TRUNCATED = 2
    CUT = 3
    LOST = 4

cdef enum:  # which call of an environment is running, in a heartbeat's `activity`
    OUTSIDE = 0
    STEPPING = 1
    RESETTING = 2

cdef enum:
    ANY = -1  # a length that the caller does not fix


cdef inline cnp.ndarray plain(object array, str name, bint writes):
    """Returns `array`, having checked that it is rows of numbers in one aligned block of memory."""
    if not cnp.PyArray_Check(array):
        raise TypeError(f"{name} must be a NumPy array, not {type(array).__name__}")
    cdef cnp.ndarray checked = <cnp.ndarray>array
    if not cnp.PyArray_ISNUMBER(checked):
        raise TypeError(f"{name} must hold numbers, not {array.dtype}")
    if cnp.PyArray_NDIM(checked) == 0 or not cnp.PyArray_ISCARRAY_RO(checked):
        raise ValueError(f"{name} must have rows, and be C-contiguous, aligned and in native byte order")
    if writes and not cnp.PyArray_ISWRITEABLE(checked):
        raise ValueError(f"{name} is read-only")
    return checked


cdef inline cnp.ndarray typed(object array, str name, int dtype, bint writes):
    """Returns `array`, having checked that it is `plain` and has the given dtype."""
    cdef cnp.ndarray checked = plain(array, name, writes)
    if not cnp.PyArray_EquivTypenums(cnp.PyArray_TYPE(checked), dtype):
        raise TypeError(f"{name} must be {cnp.PyArray_DescrFromType(dtype)}, not {array.dtype}")
    return checked


cdef inline void* vector(object array, str name, int dtype, Py_ssize_t n, bint writes=False) except NULL:
    """Returns the memory of `array`, having checked that it is a vector of `n` entries of `dtype`."""
    cdef cnp.ndarray checked = typed(array, name, dtype, writes)
    if cnp.PyArray_NDIM(checked) != 1 or (n != ANY and cnp.PyArray_DIM(checked, 0) != n):
        raise ValueError(f"{name} must have shape ({'n' if n == ANY else str(n)},), not {array.shape}")
    return cnp.PyArray_DATA(checked)


cdef inline float* floats(object array, str name, Py_ssize_t n, bint writes=False) except NULL:
    """Returns the memory of `array`, having checked that it is float32 [n]."""
    return <float*>vector(array, name, cnp.NPY_FLOAT32, n, writes)


cdef inline const int64_t* indexes(
    object array, str name, Py_ssize_t n, int64_t low, int64_t high
) except NULL:
    """Returns the memory of `array`, having checked that it is int64 [n] with values in [low, high)."""
    cdef const int64_t* index = <int64_t*>vector(array, name, cnp.NPY_INT64, n)
    cdef Py_ssize_t i
    for i in range(len(array)):
        if index[i] < low or index[i] >= high:
            raise IndexError(f"{name}[{i}] is {index[i]}, outside [{low}, {high})")
    return index


cdef inline void* start(object array) noexcept:
    """Returns the memory of an array that the kernel made itself, or has checked."""
    return cnp.PyArray_DATA(<cnp.ndarray>array)


cdef inline Py_ssize_t row_bytes(cnp.ndarray array) noexcept:
    """Returns the size of one row of `array`, in bytes."""
    cdef Py_ssize_t axis, size = cnp.PyArray_ITEMSIZE(array)
    for axis in range(1, cnp.PyArray_NDIM(array)):
        size *= cnp.PyArray_DIM(array, axis)
    return size


cdef inline void copy_row(char* to, const char* source, Py_ssize_t size) noexcept nogil:
    """Copies `size` bytes."""
    # A memcpy of constant size is one instruction; a call costs more than these rows do.
    if size == 4:
        memcpy(to, source, 4)
    elif size == 8:
        memcpy(to, source, 8)
    elif size == 16:
        memcpy(to, source, 16)
    elif size == 32:
        memcpy(to, source, 32)
    else:
        memcpy(to, source, size)


cdef inline int same_rows(cnp.ndarray a, cnp.ndarray b) except -1:
    """Raises unless a row of `a` can be copied to a row of `b` byte for byte."""
    cdef int axis
    cdef bint same = cnp.PyArray_NDIM(a) == cnp.PyArray_NDIM(b)
    if not cnp.PyArray_EquivArrTypes(a, b):
        raise TypeError(f"cannot copy {(<object>a).dtype} rows to {(<object>b).dtype} rows")
    for axis in range(1, cnp.PyArray_NDIM(a)):
        same = same and cnp.PyArray_DIM(a, axis) == cnp.PyArray_DIM(b, axis)
    if not same:
        raise ValueError(f"cannot copy rows of shape {(<object>a).shape[1:]} to {(<object>b).shape[1:]}")
    return 0


cdef inline int apart(cnp.ndarray a, cnp.ndarray b) except -1:
    """Raises if writing one array would change the other, such as indices already checked."""
    cdef char* first = cnp.PyArray_BYTES(a)
    cdef char* second = cnp.PyArray_BYTES(b)
    if first < second + cnp.PyArray_NBYTES(b) and second < first + cnp.PyArray_NBYTES(a):
        raise ValueError("an output array shares memory with an input")
    return 0


cdef inline cnp.ndarray new_vector(Py_ssize_t n, int dtype):
    """Returns a new vector, whose entries are not set."""
    cdef cnp.npy_intp shape = n
    return cnp.PyArray_EMPTY(1, &shape, dtype, 0)


cdef inline float* cache_aligned(cnp.ndarray array) noexcept:
    """Returns the first 64-byte boundary in a float32 array that was made 16 elements too long."""
    return <float*>((<size_t>cnp.PyArray_DATA(array) + 63) & ~<size_t>63)
