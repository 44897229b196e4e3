#include "src/device/runtime.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <system_error>

#include "src/base/check.hpp"
#include "src/base/shared_library.hpp"
#include "src/device/cuda_library.hpp"
#include "src/device/kernel_bodies.hpp"
#include "src/device/verdicts.hpp"

// The compiled kernels. Embedding them as data keeps nvcc's start-up code, and with it a
// link to the CUDA runtime, out of every program.
asm(".pushsection .rodata\n"
    ".balign 16\n"
    ".globl regroup_fatbin\n"
    ".hidden regroup_fatbin\n"
    "regroup_fatbin: .incbin \"" REGROUP_FATBIN
    "\"\n"
    ".popsection");
extern "C" const unsigned char regroup_fatbin[];

namespace regroup::device {

const CudaLibrary& CudaLibrary::load() {
  static const CudaLibrary cuda = [] {
    const SharedLibrary library("the CUDA driver", "REGROUP_CUDA_LIBRARY", {"libcuda.so.1"});
    CudaLibrary loaded;
    // cuda.h defines some names as macros for versioned symbols, such as cuMemAlloc_v2. The second
    // macro expands those before the first quotes them.
#define REGROUP_QUOTE(symbol) #symbol
#define REGROUP_RESOLVE(name) library.resolve(REGROUP_QUOTE(name), loaded.name);
    REGROUP_CUDA_FUNCTIONS(REGROUP_RESOLVE)
#undef REGROUP_RESOLVE
#undef REGROUP_QUOTE
    return loaded;
  }();
  return cuda;
}

namespace runtime {
namespace {

constexpr int no_device = -1;
std::atomic<int> chosen_device = no_device;
std::atomic<const Finding*> first_loss = nullptr;  // Never freed: any thread may read it at exit.

CUstream native(CudaStream stream) {
  require(stream.handle != CU_STREAM_PER_THREAD,
          "cudaStreamPerThread cannot be used: to NCCL's threads it would mean another stream");
  return static_cast<CUstream>(stream.handle);
}

CUdeviceptr native(const void* data) { return std::bit_cast<CUdeviceptr>(data); }

const char* describe(CUresult status) {
  const char* text = nullptr;
  CudaLibrary::load().cuGetErrorString(status, &text);
  return text != nullptr ? text : "an unknown error";
}

void check(CUresult status, const char* call) {
  if (status == CUDA_SUCCESS) [[likely]] {
    return;
  }
  const std::string text =
      fmt::format("{}: {} (CUDA error {})", call, describe(status), static_cast<int>(status));
  if (status == CUDA_ERROR_OUT_OF_MEMORY) {
    throw std::system_error(std::make_error_code(std::errc::not_enough_memory), text);
  }
  const Verdict verdict = judge_cuda_error(status);
  if (verdict == Verdict::proceed) throw UsageError(text);

  const auto* finding = new Finding{verdict, text};
  const Finding* none = nullptr;
  if (!first_loss.compare_exchange_strong(none, finding)) delete finding;
  throw Error(*first_loss.load());
}

const CudaLibrary& cuda() {
  bind();
  return CudaLibrary::load();
}

/// Queries a stream or an event. Background threads poll while the application may be capturing a
/// graph. In CUDA's default capture mode such a query would fail and invalidate the capture, so
/// this thread switches to the thread-local mode for the query.
template <class Handle>
bool is_ready(CUresult (*query)(Handle), Handle handle, const char* call) {
  const CudaLibrary& library = CudaLibrary::load();
  CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_THREAD_LOCAL;
  library.cuThreadExchangeStreamCaptureMode(&mode);
  const CUresult status = query(handle);
  library.cuThreadExchangeStreamCaptureMode(&mode);
  if (status == CUDA_ERROR_NOT_READY) return false;
  check(status, call);
  return true;
}

/// The device of the calling thread's context, which cudaSetDevice() sets. A CUdevice is an
/// ordinal.
int current_device() {
  const CudaLibrary& library = CudaLibrary::load();
  CUcontext context = nullptr;
  check(library.cuCtxGetCurrent(&context), "cuCtxGetCurrent");
  CUdevice current = no_device;
  if (context != nullptr) check(library.cuCtxGetDevice(&current), "cuCtxGetDevice");
  return current;
}

/// Does what cudaSetDevice() does, with the context that the program's CUDA runtime uses too.
CUresult make_current() {
  static std::atomic<CUcontext> primary = nullptr;  // It is never released.
  const CudaLibrary& library = CudaLibrary::load();
  CUcontext context = primary;
  if (context == nullptr) {
    const CUresult status = library.cuDevicePrimaryCtxRetain(&context, chosen_device);
    if (status != CUDA_SUCCESS) return status;
    primary = context;
  }
  return library.cuCtxSetCurrent(context);
}

#define REGROUP_CALL(name, ...) check(cuda().name(__VA_ARGS__), #name)

/// Runs `call` and drops its exception, for callers that must not throw. A lost context stays lost,
/// so the next call reports it.
template <class Call>
void ignoring_errors(Call call) noexcept {
  try {
    call();
  } catch (const std::exception&) {
    return;
  }
}

}  // namespace

int device_count() {
  const CudaLibrary* library = nullptr;
  try {
    library = &CudaLibrary::load();
  } catch (const UsageError& error) {
    throw UsageError(fmt::format("no CUDA device can be used: {}", error.what()));
  }
  int count = 0;
  CUresult status = library->cuInit(0);
  if (status == CUDA_SUCCESS) status = library->cuDeviceGetCount(&count);
  require(status == CUDA_SUCCESS && count > 0, "no CUDA device can be used: {}",
          describe(status == CUDA_SUCCESS ? CUDA_ERROR_NO_DEVICE : status));
  return count;
}

void select(int ordinal) {
  const int count = device_count();
  require(ordinal >= 0 && ordinal < count, "there is no CUDA device {}: this process sees {}",
          ordinal, count);
  int before = no_device;
  chosen_device.compare_exchange_strong(before, ordinal);
  require(before == no_device || before == ordinal,
          "cannot use CUDA device {}: this process already uses device {}", ordinal, before);
  check(make_current(), "cuCtxSetCurrent");
}

void bind() {
  if (const Finding* loss = first_loss.load()) throw Error(*loss);
  if (chosen_device == no_device) {
    device_count();
    select(std::max(current_device(), 0));
  }
  if (current_device() != chosen_device) check(make_current(), "cuCtxSetCurrent");
}

void bind_regardless() noexcept {
  if (chosen_device != no_device) make_current();
}

std::optional<int> ordinal() noexcept {
  return chosen_device == no_device ? std::nullopt : std::optional<int>(chosen_device);
}

std::optional<Finding> loss() {
  const Finding* finding = first_loss.load();
  return finding != nullptr ? std::optional(*finding) : std::nullopt;
}

std::optional<Finding> probe() {
  ignoring_errors([] { is_idle(private_stream()); });
  return loss();
}

std::string pci_bus_id() {
  std::array<char, 32> text = {};
  bind();
  REGROUP_CALL(cuDeviceGetPCIBusId, text.data(), text.size(), chosen_device);
  return text.data();
}

CudaStream create_stream(bool has_high_priority) {
  int lowest = 0;
  int highest = 0;
  REGROUP_CALL(cuCtxGetStreamPriorityRange, &lowest, &highest);
  CUstream made = nullptr;
  REGROUP_CALL(cuStreamCreateWithPriority, &made, CU_STREAM_NON_BLOCKING,
               has_high_priority ? highest : lowest);
  return {made};
}

CudaStream private_stream() {
  static const CudaStream stream = create_stream();
  return stream;
}

bool is_reachable(const void* data) {
  std::array attributes{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  unsigned type = 0;  // It stays 0 for memory that CUDA does not know.
  int owner = no_device;
  std::array<void*, 2> values{&type, &owner};
  REGROUP_CALL(cuPointerGetAttributes, attributes.size(), attributes.data(), values.data(),
               native(data));
  return type == CU_MEMORYTYPE_DEVICE ? owner == chosen_device : type != 0;
}

bool is_capturing(CudaStream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  REGROUP_CALL(cuStreamIsCapturing, native(stream), &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

bool is_idle(CudaStream stream) {
  return is_ready(cuda().cuStreamQuery, native(stream), "cuStreamQuery");
}

void* allocate(std::size_t bytes) {
  CUdeviceptr data = 0;
  REGROUP_CALL(cuMemAlloc, &data, bytes);
  return std::bit_cast<void*>(data);
}

void release(void* data) noexcept {
  ignoring_errors([&] { cuda().cuMemFree(native(data)); });
}

void* allocate(std::size_t bytes, CudaStream stream) {
  CUdeviceptr data = 0;
  REGROUP_CALL(cuMemAllocAsync, &data, bytes, native(stream));
  return std::bit_cast<void*>(data);
}

void release(void* data, CudaStream stream) noexcept {
  ignoring_errors([&] { cuda().cuMemFreeAsync(native(data), native(stream)); });
}

void* allocate_pinned(std::size_t bytes) {
  void* data = nullptr;
  REGROUP_CALL(cuMemHostAlloc, &data, bytes, CU_MEMHOSTALLOC_DEVICEMAP);
  return data;
}

void zero(void* data, std::size_t bytes, CudaStream stream) {
  REGROUP_CALL(cuMemsetD8Async, native(data), 0, bytes, native(stream));
}

void copy(const void* from, void* to, std::size_t bytes, CudaStream stream) {
  REGROUP_CALL(cuMemcpyAsync, native(to), native(from), bytes, native(stream));
}

const void* find_kernel(const char* name) {
  static auto* const library = [] {
    CUlibrary loaded = nullptr;
    REGROUP_CALL(cuLibraryLoadData, &loaded, regroup_fatbin, nullptr, nullptr, 0, nullptr, nullptr,
                 0);
    return loaded;
  }();
  CUkernel kernel = nullptr;
  REGROUP_CALL(cuLibraryGetKernel, &kernel, library, name);
  // Asking for its function loads the kernel now. CUDA would otherwise load it at the first launch,
  // and loading can wait for a running collective, which may never end.
  CUfunction function = nullptr;
  REGROUP_CALL(cuKernelGetFunction, &function, kernel);
  return kernel;
}

void launch(const void* kernel, std::size_t threads, const void* arguments, CudaStream stream) {
  const std::size_t blocks = divide_up(threads, block_threads);
  require(blocks <= INT32_MAX, "a kernel would need {} threads, which is too many", threads);
  std::array list{const_cast<void*>(arguments)};
  REGROUP_CALL(cuLaunchKernel, static_cast<CUfunction>(const_cast<void*>(kernel)),
               static_cast<unsigned>(blocks), 1, 1, block_threads, 1, 1, 0, native(stream),
               list.data(), nullptr);
}

Event create_event() {
  CUevent event = nullptr;
  REGROUP_CALL(cuEventCreate, &event, CU_EVENT_DISABLE_TIMING);
  return event;
}

void record(Event event, CudaStream stream) {
  REGROUP_CALL(cuEventRecord, static_cast<CUevent>(event), native(stream));
}

bool has_happened(Event event) {
  return is_ready(cuda().cuEventQuery, static_cast<CUevent>(event), "cuEventQuery");
}

void wait(CudaStream stream, Event event) {
  REGROUP_CALL(cuStreamWaitEvent, native(stream), static_cast<CUevent>(event), 0);
}

}  // namespace runtime
}  // namespace regroup::device
