"""Checks, in nanoseconds each, that Python objects still hold what they held."""

cimport cython
from cpython.dict cimport PyDict_GetItem, PyDict_Next, PyDict_Size
from cpython.object cimport PyObject

ABSENT = object()  # stands for an entry or an attribute that is not there
cdef object absent = ABSENT


cdef bint alike(object now, object before):
    """Returns whether two values are one object, or numbers or strings that cannot be told apart."""
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if type(now) is float:
        return now == before != 0
    return type(now) in (int, str, bytes) and now == before


cdef bint same_items(object mapping, tuple keys, tuple values):
    cdef Py_ssize_t position = 0, i = 0
    cdef PyObject* key
    cdef PyObject* value
    if PyDict_Size(mapping) != len(keys):
        return False
    while PyDict_Next(mapping, &position, &key, &value):
        if not (alike(<object>key, keys[i]) and alike(<object>value, values[i])):
            return False
        i += 1
    return True


cdef bint same_members(object collection, tuple members):
    cdef Py_ssize_t i = 0
    if len(collection) != len(members):
        return False
    for member in collection:
        if not alike(member, members[i]):
            return False
        i += 1
    return True


cdef enum:
    ENTRY, ITEMS, MEMBERS, READING


@cython.final
cdef class Guard:
    """One thing that must not change. The functions below make them.

    Attributes:
        holder: The object that is looked at.
        key: The entry's key, the mapping's keys, or the function that reads the holder.
        expected: What was found when the guard was made.
    """

    cdef int kind
    cdef readonly object holder, key, expected

    def __cinit__(self, int kind, holder, key, expected):
        self.kind, self.holder, self.key, self.expected = kind, holder, key, expected

    cdef int holds(self) except -1:
        cdef PyObject* found
        if self.kind == ENTRY:
            found = PyDict_GetItem(self.holder, self.key)
            return alike(absent if found == NULL else <object>found, self.expected)
        if self.kind == ITEMS:
            return same_items(self.holder, <tuple>self.key, <tuple>self.expected)
        if self.kind == MEMBERS:
            return same_members(self.holder, <tuple>self.expected)
        return alike(self.key(self.holder), self.expected)


def entry(mapping, key, expected):
    """Guards one entry of a dict, or with `ABSENT` its absence."""
    return Guard(ENTRY, mapping, key, expected)


def items(mapping):
    """Guards all the keys and values of a dict."""
    return Guard(ITEMS, mapping, tuple(dict.keys(mapping)), tuple(dict.values(mapping)))


def members(collection):
    """Guards the members of a list, a set or a deque."""
    return Guard(MEMBERS, collection, None, tuple(collection))


def reading(holder, read):
    """Guards what `read(holder)` returns."""
    return Guard(READING, holder, read, read(holder))


def first_broken(list guards):
    """Returns the first of the guards that does not hold, or `None` if all do."""
    for guard in guards:
        if not (<Guard?>guard).holds():
            return guard
    return None
