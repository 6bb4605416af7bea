// Exposes the functions that every call of an op runs. pybind11's dispatch would double their time.
#pragma once

#include <pybind11/pybind11.h>

#include <stdexcept>

namespace ext {

template <auto Function, Py_ssize_t Count>
PyObject* call_positionally(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  try {
    if (count != Count) throw std::invalid_argument("wrong number of arguments");
    return Function(self, args).release().ptr();
  } catch (pybind11::error_already_set& error) {
    error.restore();
  } catch (const std::invalid_argument& error) {
    PyErr_SetString(PyExc_ValueError, error.what());
  } catch (const std::exception& error) {
    PyErr_SetString(PyExc_RuntimeError, error.what());
  }
  return nullptr;
}

// Returns a callable of Count arguments, which runs Function(self, arguments).
template <auto Function, Py_ssize_t Count>
pybind11::object fast_call(const char* name, pybind11::handle self = {}) {
  static PyMethodDef definition = {
      name, reinterpret_cast<PyCFunction>(call_positionally<Function, Count>), METH_FASTCALL};
  return pybind11::reinterpret_steal<pybind11::object>(PyCFunction_New(&definition, self.ptr()));
}

// A list or a tuple, read where it is.
class Items {
 public:
  explicit Items(pybind11::handle sequence) : sequence_(sequence.ptr()) {
    if (!PyList_Check(sequence_) && !PyTuple_Check(sequence_))
      throw std::invalid_argument("expected a list or a tuple");
  }

  size_t size() const { return PySequence_Fast_GET_SIZE(sequence_); }

  pybind11::handle operator[](size_t index) const {
    if (index >= size()) throw std::out_of_range("no such item");
    return PySequence_Fast_GET_ITEM(sequence_, index);
  }

 private:
  PyObject* sequence_;
};

}  // namespace ext
