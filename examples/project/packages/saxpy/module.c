#include <Python.h>

const char *saxpy_architectures(void);

static PyObject *architectures(PyObject *self, PyObject *args) { return PyUnicode_FromString(saxpy_architectures()); }

static PyMethodDef methods[] = {{"architectures", architectures, METH_NOARGS, "What nvcc compiled for."}, {NULL}};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "saxpy", NULL, -1, methods};

PyMODINIT_FUNC PyInit_saxpy(void) { return PyModule_Create(&module); }
