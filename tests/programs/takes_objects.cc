#include <Python.h>

extern "C" void takes(PyObject* first, PyObject* all) { asm volatile("nop"); }
