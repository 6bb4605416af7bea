// Reads tensors through DLPack's C exchange API, which is stable, needs no libtorch, and takes a
// twentieth of the time of asking for each attribute from Python.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>

#include "fast_call.h"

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
inline pybind11::object signature(PyObject* exchange, PyObject* const* arguments) {
  auto* api =
      static_cast<const DLExchange*>(PyCapsule_GetPointer(exchange, PyCapsule_GetName(exchange)));
  while (api && api->major_version != 1) api = api->older;
  if (!api || !api->view_tensor) throw std::runtime_error("PyTorch does not offer DLPack 1");
  static thread_local std::pair<std::string, std::string> kept;  // with their memory
  auto& [kinds, sizes] = kept;
  kinds.clear(), sizes.clear();
  const auto append = [](std::string& bytes, const auto* values, size_t count) {
    bytes.append(reinterpret_cast<const char*>(values), count * sizeof(*values));
  };
  pybind11::list addresses;
  const Items tensors(arguments[0]);
  for (size_t i = 0; i < tensors.size(); ++i) {
    const pybind11::handle object = tensors[i];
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

}  // namespace ext
