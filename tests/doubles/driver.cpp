// A double of the CUDA driver, with eight devices that all run on the host. Kernels run the real
// code of "src/device/kernel_bodies.hpp".

#include <array>
#include <bit>
#include <cstdio>
#include <cstring>
#include <map>
#include <string_view>
#include <utility>
#include <vector>

#include "src/device/kernel_bodies.hpp"
#include "tests/doubles/machine.hpp"

using doubles::counts;
using doubles::device_memory;
using doubles::sticky_error;
using doubles::Stream;

struct CUctx_st {};

struct CUevent_st {
  std::atomic<Stream*> stream = nullptr;
  std::atomic<std::uint64_t> position = 0;
};

struct CUkern_st {
  std::function<void()> (*bind)(const void* arguments, std::size_t threads);
};

namespace {

using namespace regroup;
using namespace regroup::device;

constexpr int devices = 8;
std::array<CUctx_st, devices> contexts;
thread_local CUcontext current_context = nullptr;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
// The stream whose graph is being captured, in the global mode. The double records no graph.
std::atomic<CUstream> captured = nullptr;
std::atomic<bool> capture_is_spoilt = false;
thread_local const std::function<void()>* interruption = nullptr;

void* pointer(CUdeviceptr address) { return std::bit_cast<void*>(address); }

/// Replaces a device address by the memory behind it. A null pointer fails as it does on a device,
/// which tests rely on. Any other invalid pointer is a bug in Regroup, and ends the process.
template <class T>
void map(T*& address, std::size_t count, DataType type) {
  if (address == nullptr && count > 0) {
    sticky_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    return;
  }
  address = device_memory(address, count * size_of(type));
}

// These translate each address in a kernel's arguments, and check the whole range that it may
// access.

void map(Convert& k) {
  map(k.from, k.count, k.from_type);
  map(k.to, k.count, k.to_type);
}

void map(Accumulate& k) {
  map(k.terms, k.count, k.type);
  map(k.sums, k.count, DataType::float32);
}

void map(AccumulateFixed& k) {
  map(k.terms, k.count, k.type);
  map(k.sums, k.count, DataType::int64);
  map(k.overflow, 1, DataType::int32);
}

/// Points `table` at a copy of itself, which lasts until this thread's next such kernel.
template <class Entry>
std::vector<Entry>& map_table(const Entry*& table, std::size_t count) {
  thread_local std::vector<Entry> copy;
  table = device_memory(table, count * sizeof(Entry));
  copy.assign(table, table + count);
  table = copy.data();
  return copy;
}

void map(Squares& k) {
  for (Squares::Array& array : map_table(k.arrays, k.array_count)) {
    map(array.values, array.count, array.type);
    map(array.words, Squares::rows * kernels::exact::word_count, DataType::int64);
  }
}

void map(device::AdamW& k) {
  map(k.gradients, k.count, k.gradient_type);
  for (float** state : {&k.master, &k.exp_avg, &k.exp_avg_sq}) {
    map(*state, k.count, DataType::float32);
  }
  if (k.parameters != nullptr) map(k.parameters, k.count, k.parameter_type);
}

void map(kernels::SplitFloats& parts, std::size_t count) {
  map(parts.rounded, count, DataType::bfloat16);
  map(parts.low, count, DataType::bfloat16);
  map(parts.carries, divide_up(parts.first_bit + count, 8), DataType::uint8);
}

void map(Split& k) {
  map(k.values, k.count, DataType::float32);
  map(k.parts, k.count);
}

void map(Join& k) {
  map(k.parts, k.count);
  map(k.values, k.count, DataType::float32);
}

void map(Reduce& k) {
  map(k.terms, k.arrays * k.count, k.type);
  map(k.output, k.count, k.type);
}

void map(OrderKeys& k) {
  map(k.values, k.count, k.type);
  map(k.keys, k.count, k.type == DataType::float64 ? DataType::int64 : DataType::int32);
}

void map(Checksum& k) {
  if (k.differs != nullptr && !doubles::is_pinned(k.differs)) {
    doubles::misuse("a kernel touched pageable memory");
  }
  for (ChecksumArray& array : map_table(k.arrays, k.array_count)) {
    map(array.data, array.bytes, DataType::uint8);
    map(array.sums, array.blocks(), DataType::int64);
    if (array.marks != nullptr) map(array.marks, array.blocks(), DataType::int64);
  }
}

template <class Kernel>
std::function<void()> bind_kernel(const void* arguments, std::size_t threads) {
  if constexpr (std::is_same_v<Kernel, Checksum>) ++counts.checksum_launches;
  return [kernel = *static_cast<const Kernel*>(arguments), threads]() mutable {
    map(kernel);
    if (sticky_error != CUDA_SUCCESS) return;
    for (std::size_t thread = threads; thread-- > 0;) kernel(thread);  // No order is promised.
  };
}

template <class Work>
CUresult unless_lost(Work work) {
  if (sticky_error == CUDA_SUCCESS) work();
  return sticky_error;
}

void count_wait() {
  if (std::exchange(doubles::has_new_work, false)) ++counts.waits;
}

CUresult query(const Stream& stream, std::uint64_t position) {
  count_wait();
  if (captured != nullptr && capture_mode == CU_STREAM_CAPTURE_MODE_GLOBAL) {
    capture_is_spoilt = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  const bool reached = stream.has_reached(position);
  return sticky_error != CUDA_SUCCESS ? sticky_error.load()
         : reached                    ? CUDA_SUCCESS
                                      : CUDA_ERROR_NOT_READY;
}

}  // namespace

CUresult cuInit(unsigned /*flags*/) { return CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int* count) {
  *count = devices;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (device < 0 || device >= devices) return CUDA_ERROR_INVALID_DEVICE;
  *context = &contexts.at(device);
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current_context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  current_context = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  if (current_context == nullptr) return CUDA_ERROR_INVALID_CONTEXT;
  *device = static_cast<CUdevice>(current_context - contexts.data());
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char* text, int length, CUdevice device) {
  std::snprintf(text, length, "0000:%02x:00.0", device);
  return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult /*error*/, const char** text) {
  *text = "an error of the double";
  return CUDA_SUCCESS;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t bytes) {
  if (sticky_error != CUDA_SUCCESS) return sticky_error;
  *address = std::bit_cast<CUdeviceptr>(doubles::allocate(bytes));
  return *address != 0 ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemAllocAsync(CUdeviceptr* address, size_t bytes, CUstream /*stream*/) {
  return cuMemAlloc(address, bytes);
}

CUresult cuMemHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return unless_lost([&] { *address = doubles::allocate_pinned(bytes); });
}

CUresult cuMemFree(CUdeviceptr address) {
  count_wait();
  return unless_lost([&] {
    Stream::synchronize_all();
    doubles::release(pointer(address));
  });
}

CUresult cuMemFreeAsync(CUdeviceptr address, CUstream stream) {
  const bool had_new_work = doubles::has_new_work;
  unless_lost([&] { Stream::of(stream).push([address] { doubles::release(pointer(address)); }); });
  doubles::has_new_work = had_new_work;
  return sticky_error;
}

/// For tests: what this thread has done so far.
extern "C" const doubles::Counts* doubles_counts() { return &counts; }

/// For tests: see is_memory_full.
extern "C" void doubles_fill_memory(bool is_full) { doubles::is_memory_full = is_full; }

/// For tests: puts `work` on `stream`, as a program puts its own kernel there.
extern "C" void doubles_enqueue(CUstream stream, const std::function<void()>& work) {
  Stream::of(stream).push(work);
}

/// For tests: runs `work` when this thread next asks about a pointer, as Regroup does before a
/// launch.
extern "C" void doubles_interrupt(const std::function<void()>& work) { interruption = &work; }

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* attributes, void** values,
                                CUdeviceptr address) {
  if (const auto* work = std::exchange(interruption, nullptr)) (*work)();
  const int type = doubles::backing(pointer(address), 1) != nullptr ? CU_MEMORYTYPE_DEVICE
                   : doubles::is_pinned(pointer(address))           ? CU_MEMORYTYPE_HOST
                                                                    : 0;
  for (unsigned i = 0; i < count; ++i) {
    int* const value = static_cast<int*>(values[i]);
    if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *value = type;
    if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL) cuCtxGetDevice(value);
  }
  return sticky_error;
}

CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char byte, size_t bytes, CUstream stream) {
  return unless_lost([&] {
    Stream::of(stream).push(
        [=] { std::memset(device_memory(pointer(address), bytes), byte, bytes); });
  });
}

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, size_t bytes, CUstream stream) {
  void* const to = pointer(target);
  const void* const from = pointer(source);
  const bool from_device = doubles::backing(from, 1) != nullptr;
  const bool to_device = doubles::backing(to, 1) != nullptr;
  return unless_lost([&] {
    Stream::of(stream).push([=] {
      std::memcpy(to_device ? device_memory(to, bytes) : to,
                  from_device ? device_memory(from, bytes) : from, bytes);
    });
    if (from_device && to_device) return;
    counts.bytes_through_host += static_cast<std::int64_t>(bytes);
    if (doubles::is_pinned(from_device ? to : from)) return;
    count_wait();
    Stream::of(stream).synchronize();
  });
}

CUresult cuCtxGetStreamPriorityRange(int* lowest, int* highest) {
  *lowest = 0;
  *highest = -5;
  return sticky_error;
}

CUresult cuStreamCreate(CUstream* stream, unsigned /*flags*/) {
  return unless_lost([&] { *stream = reinterpret_cast<CUstream>(new Stream); });
}

CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned flags, int priority) {
  if (priority < 0) ++counts.high_priority_streams;
  return cuStreamCreate(stream, flags);
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode /*mode*/) {
  captured = stream;
  return sticky_error;
}

CUresult cuStreamEndCapture(CUstream /*stream*/, CUgraph* /*graph*/) {
  captured = nullptr;
  return capture_is_spoilt.exchange(false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  const bool is_captured = stream != nullptr && stream == captured;
  *status = is_captured ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  return sticky_error;
}

CUresult cuStreamQuery(CUstream stream) {
  return query(Stream::of(stream), Stream::of(stream).end());
}

CUresult cuEventCreate(CUevent* event, unsigned /*flags*/) {
  return unless_lost([&] { *event = new CUevent_st; });
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  event->stream = &Stream::of(stream);
  event->position = Stream::of(stream).end();
  return sticky_error;
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned /*flags*/) {
  return unless_lost([&] {
    if (event->stream == nullptr) return;
    Stream::of(stream).push(
        [other = event->stream.load(), end = event->position.load()] { other->wait_for(end); });
  });
}

CUresult cuEventQuery(CUevent event) {
  return event->stream == nullptr ? CUDA_SUCCESS : query(*event->stream, event->position);
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  constexpr std::uint32_t fatbin_magic = 0xba55ed50;
  if (std::memcmp(code, &fatbin_magic, sizeof fatbin_magic) != 0) return CUDA_ERROR_INVALID_IMAGE;
  *library = static_cast<CUlibrary>(const_cast<void*>(code));
  return sticky_error;
}

CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary /*library*/, const char* name) {
#define REGROUP_ENTRY(Name) {"regroup_" #Name, {bind_kernel<device::Name>}},
  static auto& known = *new std::map<std::string_view, CUkern_st>{REGROUP_KERNELS(REGROUP_ENTRY)};
#undef REGROUP_ENTRY
  const auto found = known.find(name);
  if (found == known.end()) return CUDA_ERROR_NOT_FOUND;
  *kernel = &found->second;
  return sticky_error;
}

CUresult cuKernelGetFunction(CUfunction* /*function*/, CUkernel /*kernel*/) { return sticky_error; }

CUresult cuLaunchKernel(CUfunction kernel, unsigned blocks, unsigned, unsigned, unsigned threads,
                        unsigned, unsigned, unsigned /*shared_bytes*/, CUstream stream,
                        void** arguments, void** /*extra*/) {
  if (blocks == 0 || threads != block_threads) return CUDA_ERROR_INVALID_VALUE;
  const auto bind = reinterpret_cast<CUkernel>(kernel)->bind;
  return unless_lost(
      [&] { Stream::of(stream).push(bind(arguments[0], std::size_t{blocks} * threads)); });
}
