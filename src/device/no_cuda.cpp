// What a build without CUDA has in place of runtime.cpp and communicator.cpp.

#include "regroup/errors.hpp"
#include "src/device/communicator.hpp"
#include "src/device/runtime.hpp"

namespace regroup::device {
namespace {

[[noreturn]] void refuse() {
  throw UsageError(
      "this build of Regroup has no CUDA support; build it with REGROUP_CUDA=ON, the CUDA toolkit "
      "12.0 or later and NCCL's header");
}

}  // namespace

namespace runtime {

std::optional<int> ordinal() noexcept { return std::nullopt; }
std::optional<Finding> loss() { return std::nullopt; }
std::optional<Finding> probe() { return std::nullopt; }
void bind_regardless() noexcept {}
void release(void*) noexcept {}
void release(void*, CudaStream) noexcept {}

int device_count() { refuse(); }
void select(int) { refuse(); }
void bind() { refuse(); }
std::string pci_bus_id() { refuse(); }
CudaStream create_stream(bool) { refuse(); }
CudaStream private_stream() { refuse(); }
bool is_reachable(const void*) { refuse(); }
bool is_capturing(CudaStream) { refuse(); }
bool is_idle(CudaStream) { refuse(); }
void* allocate(std::size_t) { refuse(); }
void* allocate(std::size_t, CudaStream) { refuse(); }
void* allocate_pinned(std::size_t) { refuse(); }
void zero(void*, std::size_t, CudaStream) { refuse(); }
void copy(const void*, void*, std::size_t, CudaStream) { refuse(); }
const void* find_kernel(const char*) { refuse(); }
void launch(const void*, std::size_t, const void*, CudaStream) { refuse(); }
Event create_event() { refuse(); }
void record(Event, CudaStream) { refuse(); }
bool has_happened(Event) { refuse(); }
void wait(CudaStream, Event) { refuse(); }

}  // namespace runtime

void Communicator::load() { refuse(); }
int Communicator::version() { refuse(); }
Communicator::Id Communicator::fresh_id() { refuse(); }
void Communicator::abort(std::span<const std::shared_ptr<Communicator>>) {}
void Communicator::connect(const Id&, int, Rank, const DeviceTuning&) { refuse(); }
void Communicator::issue(std::span<const detail::Operation>, CudaStream) { refuse(); }
bool Communicator::ready() { refuse(); }

}  // namespace regroup::device
