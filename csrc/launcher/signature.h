// Reads tensors through DLPack's C exchange API, which is stable, needs no libtorch, and takes a
// twentieth of the time of asking for each attribute from Python.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ext {

// The parts of DLPack 1's binary interface that are used here.
struct DLTensor {
  void* data;
  int32_t device_type, device_id, ndim;
  uint32_t dtype;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct DLExchange {
  uint32_t major_version, minor_version;
  const DLExchange* older;
  void* unused[3];
  int (*view_tensor)(void* object, DLTensor* tensor);
};

// For a list of tensors and Nones, returns three things: bytes that are equal for two lists just
// when the devices, types, ranks and alignments to 16 and 32 bytes are; each tensor's shape and then
// its strides, as int64; and the tensors' addresses.
inline pybind11::tuple signature(const pybind11::capsule& exchange, const pybind11::list& tensors) {
  auto* api = exchange.get_pointer<const DLExchange>();
  while (api && api->major_version != 1) api = api->older;
  if (!api || !api->view_tensor) throw std::runtime_error("PyTorch does not offer DLPack 1");
  static thread_local std::string kinds, sizes;  // which keep their memory
  kinds.clear(), sizes.clear();
  const auto append = [](std::string& bytes, const auto* values, size_t count) {
    bytes.append(reinterpret_cast<const char*>(values), count * sizeof(*values));
  };
  pybind11::list addresses;
  for (pybind11::handle object : tensors) {
    kinds.push_back(object.is_none());
    if (object.is_none()) continue;
    DLTensor tensor;
    if (api->view_tensor(object.ptr(), &tensor) != 0) throw pybind11::error_already_set();
    const uint64_t address = reinterpret_cast<uint64_t>(tensor.data) + tensor.byte_offset;
    const int32_t kind[] = {tensor.device_type, tensor.device_id, tensor.ndim,
                            int32_t(tensor.dtype), (address % 16 == 0) + (address % 32 == 0)};
    append(kinds, kind, std::size(kind));
    append(sizes, tensor.shape, tensor.ndim);
    append(sizes, tensor.strides, tensor.ndim);
    addresses.append(address);
  }
  return pybind11::make_tuple(pybind11::bytes(kinds), pybind11::bytes(sizes), addresses);
}

// Makes `signature` a function of the tensors alone. pybind11's dispatch would double its time.
inline pybind11::object signature_function(const pybind11::capsule& exchange) {
  static constexpr auto call = [](PyObject* exchange, PyObject* tensors) -> PyObject* {
    try {
      return signature(pybind11::reinterpret_borrow<pybind11::capsule>(exchange),
                       pybind11::reinterpret_borrow<pybind11::object>(tensors))
          .release()
          .ptr();
    } catch (pybind11::error_already_set& error) {
      error.restore();
    } catch (const std::exception& error) {
      PyErr_SetString(PyExc_RuntimeError, error.what());
    }
    return nullptr;
  };
  static PyMethodDef definition = {"signature", call, METH_O, nullptr};
  return pybind11::reinterpret_steal<pybind11::object>(
      PyCFunction_New(&definition, exchange.ptr()));
}

}  // namespace ext
