// A double of the CUDA runtime, with eight devices that all run on the host. Kernels run the real
// code of "src/device/kernel_bodies.hpp".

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
thread_local int current_device = 0;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
// The stream whose graph is being captured, in the global mode. The double records no graph.
std::atomic<cudaStream_t> captured = nullptr;
std::atomic<bool> capture_is_spoilt = false;
thread_local const std::function<void()>* interruption = nullptr;

/// Replaces a device address by the memory behind it. A null pointer fails as it does on a device,
/// which tests rely on. Any other invalid pointer is a bug in Regroup, and ends the process.
template <class T>
void map(T*& pointer, std::size_t count, DataType type) {
  if (pointer == nullptr && count > 0) {
    sticky_error = cudaErrorIllegalAddress;
    return;
  }
  pointer = device_memory(pointer, count * size_of(type));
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
    if (sticky_error != cudaSuccess) return;
    for (std::size_t thread = threads; thread-- > 0;) kernel(thread);  // No order is promised.
  };
}

template <class Work>
cudaError_t unless_lost(Work work) {
  if (sticky_error == cudaSuccess) work();
  return sticky_error;
}

void count_wait() {
  if (std::exchange(doubles::has_new_work, false)) ++counts.waits;
}

cudaError_t query(const Stream& stream, std::uint64_t position) {
  count_wait();
  if (captured != nullptr && capture_mode == cudaStreamCaptureModeGlobal) {
    capture_is_spoilt = true;
    return cudaErrorStreamCaptureUnsupported;
  }
  const bool reached = stream.has_reached(position);
  return sticky_error != cudaSuccess ? sticky_error.load()
         : reached                   ? cudaSuccess
                                     : cudaErrorNotReady;
}

}  // namespace

cudaError_t cudaGetDeviceCount(int* count) {
  *count = devices;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= devices) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int length, int device) {
  std::snprintf(text, length, "0000:%02x:00.0", device);
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return sticky_error; }

const char* cudaGetErrorString(cudaError_t /*error*/) { return "an error of the double"; }

cudaError_t cudaMalloc(void** address, size_t bytes) {
  if (sticky_error != cudaSuccess) return sticky_error;
  *address = doubles::allocate(bytes);
  return *address != nullptr ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaMallocAsync(void** address, size_t bytes, cudaStream_t /*stream*/) {
  return cudaMalloc(address, bytes);
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  return unless_lost([&] { *address = doubles::allocate_pinned(bytes); });
}

cudaError_t cudaFree(void* address) {
  count_wait();
  return unless_lost([&] {
    Stream::synchronize_all();
    doubles::release(address);
  });
}

cudaError_t cudaFreeAsync(void* address, cudaStream_t stream) {
  const bool had_new_work = doubles::has_new_work;
  unless_lost([&] { Stream::of(stream).push([address] { doubles::release(address); }); });
  doubles::has_new_work = had_new_work;
  return sticky_error;
}

/// For tests: what this thread has done so far.
extern "C" const doubles::Counts* doubles_counts() { return &counts; }

/// For tests: see is_memory_full.
extern "C" void doubles_fill_memory(bool is_full) { doubles::is_memory_full = is_full; }

/// For tests: puts `work` on `stream`, as a program puts its own kernel there.
extern "C" void doubles_enqueue(cudaStream_t stream, const std::function<void()>& work) {
  Stream::of(stream).push(work);
}

/// For tests: runs `work` when this thread next asks about a pointer, as Regroup does before a
/// launch.
extern "C" void doubles_interrupt(const std::function<void()>& work) { interruption = &work; }

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  if (const auto* work = std::exchange(interruption, nullptr)) (*work)();
  const bool known = doubles::backing(address, 1) != nullptr;
  attributes->type = known                         ? cudaMemoryTypeDevice
                     : doubles::is_pinned(address) ? cudaMemoryTypeHost
                                                   : cudaMemoryTypeUnregistered;
  attributes->device = current_device;
  return sticky_error;
}

cudaError_t cudaMemsetAsync(void* address, int byte, size_t bytes, cudaStream_t stream) {
  return unless_lost([&] {
    Stream::of(stream).push([=] { std::memset(device_memory(address, bytes), byte, bytes); });
  });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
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

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return unless_lost([&] { *stream = reinterpret_cast<cudaStream_t>(new Stream); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  captured = stream;
  return sticky_error;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* /*graph*/) {
  captured = nullptr;
  return capture_is_spoilt.exchange(false) ? cudaErrorStreamCaptureInvalidated : cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const bool is_captured = stream != nullptr && stream == captured;
  *status = is_captured ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return sticky_error;
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return query(Stream::of(stream), Stream::of(stream).end());
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return unless_lost([&] { *event = new CUevent_st; });
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  event->stream = &Stream::of(stream);
  event->position = Stream::of(stream).end();
  return sticky_error;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  return unless_lost([&] {
    if (event->stream == nullptr) return;
    Stream::of(stream).push(
        [other = event->stream.load(), end = event->position.load()] { other->wait_for(end); });
  });
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return event->stream == nullptr ? cudaSuccess : query(*event->stream, event->position);
}

cudaError_t cudaLibraryLoadData(cudaLibrary_t* library, const void* code, cudaJitOption*, void**,
                                unsigned, cudaLibraryOption*, void**, unsigned) {
  constexpr std::uint32_t fatbin_magic = 0xba55ed50;
  if (std::memcmp(code, &fatbin_magic, sizeof fatbin_magic) != 0)
    return cudaErrorInvalidKernelImage;
  *library = static_cast<cudaLibrary_t>(const_cast<void*>(code));
  return sticky_error;
}

cudaError_t cudaLibraryGetKernel(cudaKernel_t* kernel, cudaLibrary_t /*library*/,
                                 const char* name) {
#define REGROUP_ENTRY(Name) {"regroup_" #Name, {bind_kernel<device::Name>}},
  static auto& known = *new std::map<std::string_view, CUkern_st>{REGROUP_KERNELS(REGROUP_ENTRY)};
#undef REGROUP_ENTRY
  const auto found = known.find(name);
  if (found == known.end()) return cudaErrorSymbolNotFound;
  *kernel = &found->second;
  return sticky_error;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* /*attributes*/, const void* /*kernel*/) {
  return sticky_error;
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t /*shared_bytes*/, cudaStream_t stream) {
  if (grid.x == 0 || block.x != block_threads) return cudaErrorInvalidConfiguration;
  const auto bind = static_cast<const CUkern_st*>(kernel)->bind;
  return unless_lost(
      [&] { Stream::of(stream).push(bind(arguments[0], std::size_t{grid.x} * block.x)); });
}
