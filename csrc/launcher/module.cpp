// Loads compiled kernels and launches them. It knows nothing of any one kernel: a launch is the
// bytes of the kernel's one parameter, and the places in them that change from call to call.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

#include "driver.h"
#include "signature.h"

namespace py = pybind11;

namespace ext {
namespace {

constexpr size_t kMaxParameterBytes = 4096;

// It is loaded as a library, which belongs to no one context.
struct Kernel {
  Kernel(int index, const std::string& cubin, const std::string& name, int shared_bytes)
      : device(open_device(index)), shared_bytes(shared_bytes) {
    ContextScope scope(device);
    RelaxedCaptureScope relaxed;
    CUlibrary library;  // Never unloaded: a captured graph may outlive every Python reference.
    check(driver().cuLibraryLoadData(&library, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr,
                                     0),
          "load a kernel");
    check(driver().cuLibraryGetKernel(&handle, library, name.c_str()), "find a kernel");
    CUfunction loaded;  // Now, and not in the first launch, which may be captured.
    check(driver().cuKernelGetFunction(&loaded, handle), "load a kernel");
    check(driver().cuKernelSetAttribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                        shared_bytes, handle, device.handle),
          "reserve shared memory");
    size_t offset;
    check(driver().cuKernelGetParamInfo(handle, 0, &offset, &parameter_bytes),
          "read a kernel's parameter");
  }

  Device device;
  CUkernel handle;
  int shared_bytes;
  size_t parameter_bytes;
};

// (byte offset in the parameter, index into one of a call's lists)
using Patch = std::pair<size_t, size_t>;

// What the parameter holds at that place is added to an address.
uint64_t moved(uint64_t address, const char* place) {
  uint64_t offset;
  std::memcpy(&offset, place, sizeof(offset));
  return address + offset;
}

// A tiled tensor map with zero fill. A row of its box is one line of the 64-byte or the 128-byte
// swizzle. Dimensions run innermost first.
struct TensorMap {
  Patch patch;
  int element_bytes;  // 0 for nibbles, of which each 16 take 16 bytes in shared memory
  std::vector<cuuint64_t> sizes;
  std::vector<cuuint64_t> byte_strides;  // of every dimension but the innermost
  std::vector<cuuint32_t> box;
  bool is_small;  // runtime/launch.py says what that means

  void encode(char* parameter, uint64_t address) const {
    static constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    const auto type = element_bytes == 0   ? CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B
                      : element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const auto swizzle =
        box[0] * element_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B;
    address = moved(address, parameter + patch.first);
    check(driver().cuTensorMapEncodeTiled(
              reinterpret_cast<CUtensorMap*>(parameter + patch.first), type, sizes.size(),
              reinterpret_cast<void*>(address), sizes.data(), byte_strides.data(), box.data(),
              kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE, swizzle,
              CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encode a tensor map");
    // NVIDIA's workaround for sporadic MMU faults on Blackwell, from the notes of driver 595.71.05.
    if (is_small)
      reinterpret_cast<CUtensorMap*>(parameter + patch.first)->opaque[1] &= ~(1ull << 21);
  }
};

// A call's lists are read where they are: converting them would take a tenth of a launch's time.
template <class T>
T item(const py::sequence& values, size_t index) {
  return values[index].cast<T>();
}

template <class T>
void apply(char* parameter, const std::vector<Patch>& patches, const py::sequence& values) {
  for (auto [offset, index] : patches) {
    const T value = item<T>(values, index);
    std::memcpy(parameter + offset, &value, sizeof(T));
  }
}

struct Launch {
  Kernel kernel;
  unsigned blocks, threads;
  std::string parameter;
  std::vector<Patch> pointers, ints, floats;
  std::vector<TensorMap> tensor_maps;

  void run(uintptr_t stream, const py::sequence& addresses, const py::sequence& int_values,
           const py::sequence& float_values) const {
    if (parameter.size() != kernel.parameter_bytes || parameter.size() > kMaxParameterBytes) {
      throw std::runtime_error("a launch has " + std::to_string(parameter.size()) +
                               " bytes of parameters, but its kernel takes " +
                               std::to_string(kernel.parameter_bytes));
    }
    ContextScope scope(kernel.device);
    alignas(CUtensorMap) char bytes[kMaxParameterBytes];
    std::copy(parameter.begin(), parameter.end(), bytes);
    for (auto [offset, index] : pointers) {
      const uint64_t address = moved(item<uint64_t>(addresses, index), bytes + offset);
      std::memcpy(bytes + offset, &address, sizeof(address));
    }
    apply<int64_t>(bytes, ints, int_values);
    apply<double>(bytes, floats, float_values);
    for (const TensorMap& map : tensor_maps)
      map.encode(bytes, item<uint64_t>(addresses, map.patch.second));
    void* arguments[] = {bytes};
    py::gil_scoped_release unlocked;  // a full queue makes the launch wait
    check(driver().cuLaunchKernel(reinterpret_cast<CUfunction>(kernel.handle), blocks, 1, 1,
                                  threads, 1, 1, kernel.shared_bytes,
                                  reinterpret_cast<CUstream>(stream), arguments, nullptr),
          "launch a kernel");
  }
};

// Zeroed words that live as long as the process, outside PyTorch's allocator and graph pools.
uint64_t allocate_counters(int device, uintptr_t stream, size_t count) {
  ContextScope scope(open_device(device));
  RelaxedCaptureScope relaxed;
  CUdeviceptr address;
  check(driver().cuMemAlloc(&address, count * sizeof(uint32_t)), "allocate a counter");
  check(driver().cuMemsetD32Async(address, 0, count, reinterpret_cast<CUstream>(stream)),
        "clear a counter");
  return address;
}

// A number that no other stream ever has, or none while the stream is being captured. Handles will
// not do: the per-thread stream's is the same in every thread, and the null one in every context.
std::optional<uint64_t> stream_identity(int device, uintptr_t handle) {
  ContextScope scope(open_device(device));
  const auto stream = reinterpret_cast<CUstream>(handle);
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  // The null stream cannot be captured.
  if (stream) check(driver().cuStreamIsCapturing(stream, &status), "query a stream");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) return {};
  unsigned long long identity;
  check(driver().cuStreamGetId(stream, &identity), "identify a stream");
  return identity;
}

}  // namespace
}  // namespace ext

PYBIND11_MODULE(_launcher, module) {
  using namespace ext;
  using Patches = std::vector<Patch>;
  using Sizes = std::vector<cuuint64_t>;
  py::class_<Kernel>(module, "Kernel")
      .def(py::init<int, const std::string&, const std::string&, int>());
  py::class_<TensorMap>(module, "TensorMap")
      .def(py::init<Patch, int, Sizes, Sizes, std::vector<cuuint32_t>, bool>());
  py::class_<Launch>(module, "Launch")
      .def(py::init<Kernel, unsigned, unsigned, std::string, Patches, Patches, Patches,
                    std::vector<TensorMap>>())
      .def("run", &Launch::run);
  module.def("allocate_counters", &allocate_counters);
  module.def("driver_version", &driver_version);
  module.def("stream_identity", &stream_identity);
  module.def("signature", &signature);
}
