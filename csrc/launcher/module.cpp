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
#include "fast_call.h"
#include "formulas.h"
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

// The places in a kernel's parameter that change from call to call. Each starts with its byte
// offset. A `value` indexes the call's Values, and a `slot` its addresses or its floats.
struct IntegerPatch {
  size_t offset, bytes, value;
};

struct FloatPatch {
  size_t offset, slot;
};

struct PointerPatch {
  size_t offset, slot, displacement_value;

  uint64_t address(const Values& values, Items addresses) const {
    return addresses[slot].cast<uint64_t>() + values[displacement_value];
  }
};

// A tiled tensor map with zero fill. A row of its box is one line of the 64-byte or the 128-byte
// swizzle, or is longer and not swizzled. Dimensions run innermost first, and index the Values.
struct TensorMap {
  static constexpr size_t kMaxRank = 5;
  static constexpr int64_t kSmallSpan = 128 * 1024;

  PointerPatch place;
  int element_bytes;  // 0 for nibbles, of which each 16 take 16 bytes in shared memory
  std::vector<size_t> sizes;
  std::vector<size_t> byte_strides;  // of every dimension but the innermost
  std::vector<size_t> box;
  size_t span;  // runtime/params.py says what that means

  // The caching allocator gives a repeated call the same addresses, and encoding is slow.
  struct Encoded {
    uint64_t address = 0;
    std::array<cuuint64_t, kMaxRank> sizes = {}, byte_strides = {};
    std::array<cuuint32_t, kMaxRank> box = {};
    char bytes[sizeof(CUtensorMap)] = {};
  };
  mutable Encoded last = {};

  template <class T>
  static std::array<T, kMaxRank> gather(const std::vector<size_t>& indices, const Values& values) {
    if (indices.size() > kMaxRank)
      throw std::runtime_error("could not encode a tensor map: it has over five dimensions");
    std::array<T, kMaxRank> found = {};
    for (size_t i = 0; i < indices.size(); ++i) found[i] = values[indices[i]];
    return found;
  }

  void encode(char* parameter, const Values& values, Items addresses) const {
    const uint64_t address = place.address(values, addresses);
    const auto own_sizes = gather<cuuint64_t>(sizes, values);
    const auto own_strides = gather<cuuint64_t>(byte_strides, values);
    const auto box_sizes = gather<cuuint32_t>(box, values);
    if (address && address == last.address && own_sizes == last.sizes &&
        own_strides == last.byte_strides && box_sizes == last.box) {
      std::memcpy(parameter + place.offset, last.bytes, sizeof(last.bytes));
      return;
    }
    static constexpr cuuint32_t kEveryElement[] = {1, 1, 1, 1, 1};
    const auto type = element_bytes == 0   ? CU_TENSOR_MAP_DATA_TYPE_16U4_ALIGN16B
                      : element_bytes == 1 ? CU_TENSOR_MAP_DATA_TYPE_UINT8
                      : element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16
                                           : CU_TENSOR_MAP_DATA_TYPE_UINT32;
    const auto row_bytes = box_sizes[0] * element_bytes;
    const auto swizzle = row_bytes > 128   ? CU_TENSOR_MAP_SWIZZLE_NONE
                         : row_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B
                                           : CU_TENSOR_MAP_SWIZZLE_128B;
    auto* map = reinterpret_cast<CUtensorMap*>(parameter + place.offset);
    check(driver().cuTensorMapEncodeTiled(
              map, type, sizes.size(), reinterpret_cast<void*>(address), own_sizes.data(),
              own_strides.data(), box_sizes.data(), kEveryElement, CU_TENSOR_MAP_INTERLEAVE_NONE,
              swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
          "encode a tensor map");
    // NVIDIA's workaround for sporadic MMU faults on Blackwell, from the notes of driver 595.71.05.
    if (values[span] < kSmallSpan) map->opaque[1] &= ~(1ull << 21);
    last = {address, own_sizes, own_strides, box_sizes};
    std::memcpy(last.bytes, map, sizeof(last.bytes));
  }
};

// All of a kernel's parameter but its tensor maps, which need the driver.
struct Parameter {
  std::string constants;
  std::vector<IntegerPatch> integers;
  std::vector<FloatPatch> floats;
  std::vector<PointerPatch> pointers;

  void fill(char* target, const Values& values, Items addresses, Items float_values) const {
    const auto write = [&](size_t offset, auto value) {
      std::memcpy(target + offset, &value, sizeof(value));
    };
    std::copy(constants.begin(), constants.end(), target);
    for (const IntegerPatch& patch : integers) {
      const int64_t value = values[patch.value];
      if (patch.bytes == 8) {
        write(patch.offset, value);
      } else if (value == int32_t(value)) {
        write(patch.offset, int32_t(value));
      } else {
        throw std::invalid_argument("the tensors are too large: a kernel would count to " +
                                    std::to_string(value) + " in 32 bits");
      }
    }
    for (const FloatPatch& patch : floats)
      write(patch.offset, float_values[patch.slot].cast<double>());
    for (const PointerPatch& patch : pointers)
      write(patch.offset, patch.address(values, addresses));
  }

  py::bytes filled(const py::bytes& values, py::handle addresses, py::handle float_values) const {
    std::string bytes = constants;
    fill(bytes.data(), Values(values), Items(addresses), Items(float_values));
    return bytes;
  }
};

struct Launch {
  Kernel kernel;
  size_t ctas_value;
  unsigned threads;
  Parameter parameter;
  std::vector<TensorMap> tensor_maps;
  bool starts_early;  // csrc/common/launch.cuh says what that means

  void run(uintptr_t stream, const py::bytes& value_bytes, Items addresses,
           Items float_values) const {
    const size_t size = parameter.constants.size();
    if (size != kernel.parameter_bytes || size > kMaxParameterBytes) {
      throw std::runtime_error("a launch has " + std::to_string(size) +
                               " bytes of parameters, but its kernel takes " +
                               std::to_string(kernel.parameter_bytes));
    }
    ContextScope scope(kernel.device);
    const Values values(value_bytes);
    alignas(CUtensorMap) char bytes[kMaxParameterBytes];
    parameter.fill(bytes, values, addresses, float_values);
    for (const TensorMap& map : tensor_maps) map.encode(bytes, values, addresses);
    void* arguments[] = {bytes};
    CUlaunchAttribute early = {CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION};
    early.value.programmaticStreamSerializationAllowed = 1;
    CUlaunchConfig config = {unsigned(values[ctas_value]), 1, 1, threads, 1, 1};
    config.sharedMemBytes = kernel.shared_bytes;
    config.hStream = reinterpret_cast<CUstream>(stream);
    config.attrs = &early, config.numAttrs = starts_early;
    py::gil_scoped_release unlocked;  // a full queue makes the launch wait
    check(driver().cuLaunchKernelEx(&config, reinterpret_cast<CUfunction>(kernel.handle), arguments,
                                    nullptr),
          "launch a kernel");
  }
};

py::object run_launch(PyObject* launch, PyObject* const* arguments) {
  py::cast<const Launch&>(launch).run(py::cast<uintptr_t>(arguments[0]),
                                      py::cast<py::bytes>(arguments[1]), Items(arguments[2]),
                                      Items(arguments[3]));
  return py::none();
}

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
py::object stream_identity(PyObject*, PyObject* const* device_and_stream) {
  ContextScope scope(open_device(py::cast<int>(device_and_stream[0])));
  const auto stream = reinterpret_cast<CUstream>(py::cast<uintptr_t>(device_and_stream[1]));
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  // The null stream cannot be captured.
  if (stream) check(driver().cuStreamIsCapturing(stream, &status), "query a stream");
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) return py::none();
  unsigned long long identity;
  check(driver().cuStreamGetId(stream, &identity), "identify a stream");
  return py::int_(identity);
}

// A number that no other capture ever has, or none unless the stream is being captured.
std::optional<uint64_t> capture_identity(int device, uintptr_t stream) {
  if (!stream) return {};
  ContextScope scope(open_device(device));
  CUstreamCaptureStatus status;
  cuuint64_t identity;
  check(driver().cuStreamGetCaptureInfo_v3(reinterpret_cast<CUstream>(stream), &status, &identity,
                                           nullptr, nullptr, nullptr, nullptr),
        "query a stream");
  return status == CU_STREAM_CAPTURE_STATUS_NONE ? std::nullopt : std::optional<uint64_t>(identity);
}

}  // namespace
}  // namespace ext

PYBIND11_MODULE(_launcher, module) {
  using namespace ext;
  using namespace py::literals;
  using Indices = std::vector<size_t>;
  py::enum_<Operation>(module, "Operation")
      .value("ADD", Operation::kAdd)
      .value("SUBTRACT", Operation::kSubtract)
      .value("MULTIPLY", Operation::kMultiply)
      .value("FLOOR_DIVIDE", Operation::kFloorDivide)
      .value("REMAINDER", Operation::kRemainder)
      .value("MINIMUM", Operation::kMinimum)
      .value("MAXIMUM", Operation::kMaximum)
      .value("GCD", Operation::kGcd)
      .value("LESS", Operation::kLess)
      .value("NOT_LESS", Operation::kNotLess)
      .value("EQUAL", Operation::kEqual)
      .value("NOT_EQUAL", Operation::kNotEqual);
  py::class_<Formulas>(module, "Formulas")
      .def(py::init<size_t, std::vector<int64_t>, std::vector<Formulas::Instruction>,
                    std::vector<std::vector<uint32_t>>>(),
           "inputs"_a, "initial"_a, "instructions"_a, "tuples"_a)
      .def("evaluate", &Formulas::evaluate);
  py::class_<Kernel>(module, "Kernel")
      .def(py::init<int, const std::string&, const std::string&, int>(), "device"_a, "cubin"_a,
           "name"_a, "shared_bytes"_a);
  py::class_<IntegerPatch>(module, "IntegerPatch")
      .def(py::init<size_t, size_t, size_t>(), "offset"_a, "bytes"_a, "value"_a);
  py::class_<FloatPatch>(module, "FloatPatch")
      .def(py::init<size_t, size_t>(), "offset"_a, "slot"_a);
  py::class_<PointerPatch>(module, "PointerPatch")
      .def(py::init<size_t, size_t, size_t>(), "offset"_a, "slot"_a, "displacement_value"_a);
  py::class_<TensorMap>(module, "TensorMap")
      .def(py::init<PointerPatch, int, Indices, Indices, Indices, size_t>(), "place"_a,
           "element_bytes"_a, "sizes"_a, "byte_strides"_a, "box"_a, "span"_a);
  py::class_<Parameter>(module, "Parameter")
      .def(py::init<std::string, std::vector<IntegerPatch>, std::vector<FloatPatch>,
                    std::vector<PointerPatch>>(),
           "constants"_a, "integers"_a, "floats"_a, "pointers"_a)
      .def("filled", &Parameter::filled);
  py::class_<Launch>(module, "Launch")
      .def(py::init<Kernel, size_t, unsigned, Parameter, std::vector<TensorMap>, bool>(),
           "kernel"_a, "ctas_value"_a, "threads"_a, "parameter"_a, "tensor_maps"_a,
           "starts_early"_a)
      .def_property_readonly("run",
                             [](py::handle self) { return fast_call<run_launch, 4>("run", self); });
  module.def("allocate_counters", &allocate_counters);
  module.def("capture_identity", &capture_identity);
  module.def("driver_version", &driver_version);
  module.attr("stream_identity") = fast_call<stream_identity, 2>("stream_identity");
  module.def("signature_function", [](const py::capsule& exchange) {
    return fast_call<signature, 1>("signature", exchange);
  });
}
