#include "src/device/runtime.hpp"

#include <array>
#include <atomic>
#include <mutex>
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
    // The functions in use have the same signatures in CUDA 12.8 and 13. So whichever of the two
    // the program has loaded will do, as PyTorch's has.
    const std::string file = fmt::format("libcudart.so.{}", CUDART_VERSION / 1000);
    const SharedLibrary library(
        "the CUDA runtime", "REGROUP_CUDART_LIBRARY",
        {file, REGROUP_CUDA_LIBRARY_DIR "/" + file, "libcudart.so.13", "libcudart.so.12"});
    CudaLibrary loaded;
#define REGROUP_RESOLVE(name) library.resolve(#name, loaded.name);
    REGROUP_CUDA_FUNCTIONS(REGROUP_RESOLVE)
#undef REGROUP_RESOLVE
    return loaded;
  }();
  return cuda;
}

namespace runtime {
namespace {

constexpr int no_device = -1;
std::atomic<int> chosen_device = no_device;
std::atomic<const Finding*> first_loss = nullptr;  // Never freed: any thread may read it at exit.

cudaStream_t native(CudaStream stream) {
  require(stream.handle != cudaStreamPerThread,
          "cudaStreamPerThread cannot be used: to NCCL's threads it would mean another stream");
  return static_cast<cudaStream_t>(stream.handle);
}

void check(cudaError_t status, const char* call) {
  if (status == cudaSuccess) [[likely]] {
    return;
  }
  const CudaLibrary& cuda = CudaLibrary::load();
  cuda.cudaGetLastError();  // Clears the error, or the application would take it for its own.
  const std::string text = fmt::format("{}: {} (CUDA error {})", call,
                                       cuda.cudaGetErrorString(status), static_cast<int>(status));
  if (status == cudaErrorMemoryAllocation) {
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
bool is_ready(cudaError_t (*query)(Handle), Handle handle, const char* call) {
  const CudaLibrary& library = CudaLibrary::load();
  cudaStreamCaptureMode mode = cudaStreamCaptureModeThreadLocal;
  library.cudaThreadExchangeStreamCaptureMode(&mode);
  const cudaError_t status = query(handle);
  library.cudaThreadExchangeStreamCaptureMode(&mode);
  if (status != cudaErrorNotReady) {
    check(status, call);
    return true;
  }
  library.cudaGetLastError();
  return false;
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
  const CudaLibrary& library = CudaLibrary::load();
  int count = 0;  // Without a driver, CUDA does not write this.
  const cudaError_t status = library.cudaGetDeviceCount(&count);
  require(status == cudaSuccess && count > 0, "no CUDA device can be used: {}",
          library.cudaGetErrorString(status == cudaSuccess ? cudaErrorNoDevice : status));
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
  check(CudaLibrary::load().cudaSetDevice(ordinal), "cudaSetDevice");
}

void bind() {
  if (const Finding* loss = first_loss.load()) throw Error(*loss);
  const CudaLibrary& library = CudaLibrary::load();
  if (chosen_device == no_device) device_count();
  int current = 0;
  check(library.cudaGetDevice(&current), "cudaGetDevice");
  if (chosen_device == no_device) select(current);
  if (current != chosen_device) check(library.cudaSetDevice(chosen_device), "cudaSetDevice");
}

void bind_regardless() noexcept {
  if (chosen_device != no_device) CudaLibrary::load().cudaSetDevice(chosen_device);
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
  REGROUP_CALL(cudaDeviceGetPCIBusId, text.data(), text.size(), chosen_device);
  return text.data();
}

CudaStream create_stream() {
  cudaStream_t made = nullptr;
  REGROUP_CALL(cudaStreamCreateWithFlags, &made, cudaStreamNonBlocking);
  return {made};
}

CudaStream private_stream() {
  static const CudaStream stream = create_stream();
  return stream;
}

bool is_reachable(const void* data) {
  cudaPointerAttributes attributes = {};
  REGROUP_CALL(cudaPointerGetAttributes, &attributes, data);
  return attributes.type == cudaMemoryTypeDevice ? attributes.device == chosen_device
                                                 : attributes.type != cudaMemoryTypeUnregistered;
}

bool is_capturing(CudaStream stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  REGROUP_CALL(cudaStreamIsCapturing, native(stream), &status);
  return status != cudaStreamCaptureStatusNone;
}

bool is_idle(CudaStream stream) {
  return is_ready(cuda().cudaStreamQuery, native(stream), "cudaStreamQuery");
}

void* allocate(std::size_t bytes) {
  void* data = nullptr;
  REGROUP_CALL(cudaMalloc, &data, bytes);
  return data;
}

void release(void* data) noexcept {
  ignoring_errors([&] { cuda().cudaFree(data); });
}

void* allocate(std::size_t bytes, CudaStream stream) {
  void* data = nullptr;
  REGROUP_CALL(cudaMallocAsync, &data, bytes, native(stream));
  return data;
}

void release(void* data, CudaStream stream) noexcept {
  ignoring_errors([&] { cuda().cudaFreeAsync(data, native(stream)); });
}

void* allocate_pinned(std::size_t bytes) {
  void* data = nullptr;
  REGROUP_CALL(cudaHostAlloc, &data, bytes, cudaHostAllocMapped);
  return data;
}

void zero(void* data, std::size_t bytes, CudaStream stream) {
  REGROUP_CALL(cudaMemsetAsync, data, 0, bytes, native(stream));
}

void copy(const void* from, void* to, std::size_t bytes, CudaStream stream) {
  REGROUP_CALL(cudaMemcpyAsync, to, from, bytes, cudaMemcpyDefault, native(stream));
}

const void* find_kernel(const char* name) {
  static auto* const library = [] {
    cudaLibrary_t loaded = nullptr;
    REGROUP_CALL(cudaLibraryLoadData, &loaded, regroup_fatbin, nullptr, nullptr, 0, nullptr,
                 nullptr, 0);
    return loaded;
  }();
  cudaKernel_t kernel = nullptr;
  REGROUP_CALL(cudaLibraryGetKernel, &kernel, library, name);
  // Asking for its attributes loads the kernel now. CUDA would otherwise load it at the first
  // launch, and loading can wait for a running collective, which may never end.
  cudaFuncAttributes attributes = {};
  REGROUP_CALL(cudaFuncGetAttributes, &attributes, kernel);
  return kernel;
}

void launch(const void* kernel, std::size_t threads, const void* arguments, CudaStream stream) {
  const std::size_t blocks = divide_up(threads, block_threads);
  require(blocks <= INT32_MAX, "a kernel would need {} threads, which is too many", threads);
  std::array list{const_cast<void*>(arguments)};
  REGROUP_CALL(cudaLaunchKernel, kernel, dim3(static_cast<unsigned>(blocks)), dim3(block_threads),
               list.data(), 0, native(stream));
}

Event create_event() {
  cudaEvent_t event = nullptr;
  REGROUP_CALL(cudaEventCreateWithFlags, &event, cudaEventDisableTiming);
  return event;
}

void record(Event event, CudaStream stream) {
  REGROUP_CALL(cudaEventRecord, static_cast<cudaEvent_t>(event), native(stream));
}

bool has_happened(Event event) {
  return is_ready(cuda().cudaEventQuery, static_cast<cudaEvent_t>(event), "cudaEventQuery");
}

void wait(CudaStream stream, Event event) {
  REGROUP_CALL(cudaStreamWaitEvent, native(stream), static_cast<cudaEvent_t>(event), 0);
}

}  // namespace runtime
}  // namespace regroup::device
