#include "src/device/communicator.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <utility>
#include <vector>

#include "src/base/check.hpp"
#include "src/base/log.hpp"
#include "src/base/shared_library.hpp"
#include "src/device/nccl_library.hpp"
#include "src/device/runtime.hpp"

namespace regroup::device {
namespace {

using detail::Kind;

/// Older versions of NCCL keep a pending launch in the issuing thread's thread-local storage, but
/// Regroup polls and aborts from other threads. Versions before 2.26.2 also have a race when a
/// communicator is built after a launch.
constexpr int oldest_version = NCCL_VERSION(2, 27, 3);

std::string_view environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

void prepare_environment() {
  require(environment_variable("NCCL_COMM_ID").empty(),
          "NCCL_COMM_ID must not be set: every communicator needs a fresh id");
  require(environment_variable("NCCL_COMM_BLOCKING") != "1",
          "NCCL_COMM_BLOCKING must not be 1: a blocking communicator cannot be aborted safely");
  // NVLink SHARP is not known to survive an abort, and its sums can vary from call to call.
  ::setenv("NCCL_NVLS_ENABLE", "0", 0);
}

void check(ncclResult_t result, const char* call) {
  if (result == ncclSuccess || result == ncclInProgress) [[likely]] {
    return;
  }
  const NcclLibrary& nccl = NcclLibrary::load();
  const auto kind = result == ncclUnhandledCudaError ? NcclError::Kind::device
                    : result == ncclInvalidArgument || result == ncclInvalidUsage
                        ? NcclError::Kind::refusal
                        : NcclError::Kind::link;
  const std::string_view detail = nccl.ncclGetLastError(nullptr);
  throw NcclError(kind, fmt::format("{}: {}{}{}", call, nccl.ncclGetErrorString(result),
                                    detail.empty() ? "" : "; ", log::printable(detail)));
}

ncclDataType_t native(DataType type) {
  switch (type) {
    case DataType::float32: return ncclFloat32;
    case DataType::float64: return ncclFloat64;
    case DataType::float16: return ncclFloat16;
    case DataType::bfloat16: return ncclBfloat16;
    case DataType::int8: return ncclInt8;
    case DataType::uint8: return ncclUint8;
    case DataType::int32: return ncclInt32;
    case DataType::int64: return ncclInt64;
  }
  check_failed("a validated type", __FILE__, __LINE__);
}

ncclRedOp_t native(ReduceOp op) {
  constexpr std::array ops{ncclSum, ncclProd, ncclMin, ncclMax, ncclAvg};
  return ops.at(static_cast<std::size_t>(op));
}

ncclResult_t add_to_group(const detail::Operation& call, ncclComm_t comm, cudaStream_t stream) {
  const NcclLibrary& nccl = NcclLibrary::load();
  const void* const in = call.input.data();
  void* const out = call.output.data();
  const bool by_output =
      call.kind == Kind::broadcast || call.kind == Kind::reduce_scatter || call.kind == Kind::recv;
  const ConstBuffer sized = by_output ? ConstBuffer(call.output) : call.input;
  const std::size_t count = sized.count();
  const ncclDataType_t type = native(sized.type());
  const ncclRedOp_t op = native(call.op);
  switch (call.kind) {
    case Kind::all_reduce: return nccl.ncclAllReduce(in, out, count, type, op, comm, stream);
    case Kind::reduce: return nccl.ncclReduce(in, out, count, type, op, call.peer, comm, stream);
    case Kind::broadcast: return nccl.ncclBroadcast(in, out, count, type, call.peer, comm, stream);
    case Kind::all_gather: return nccl.ncclAllGather(in, out, count, type, comm, stream);
    case Kind::reduce_scatter:
      return nccl.ncclReduceScatter(in, out, count, type, op, comm, stream);
    case Kind::send: return nccl.ncclSend(in, count, type, call.peer, comm, stream);
    case Kind::recv: return nccl.ncclRecv(out, count, type, call.peer, comm, stream);
    default: check_failed("an operation that NCCL has", __FILE__, __LINE__);
  }
}

}  // namespace

const NcclLibrary& NcclLibrary::load() {
  static const NcclLibrary nccl = [] {
    prepare_environment();
    const SharedLibrary library("NCCL", "REGROUP_NCCL_LIBRARY",
                                {"libnccl.so.2", REGROUP_NCCL_LIBRARY_DIR "/libnccl.so.2"});
    NcclLibrary loaded;
#define REGROUP_RESOLVE(name) library.resolve(#name, loaded.name);
    REGROUP_NCCL_FUNCTIONS(REGROUP_RESOLVE)
#undef REGROUP_RESOLVE
    int version = 0;
    loaded.ncclGetVersion(&version);
    require(version >= oldest_version, "NCCL is version {}, but Regroup needs 2.27.3 ({}) or later",
            version, oldest_version);
    return loaded;
  }();
  return nccl;
}

void Communicator::load() {
  // Look for the device first. If NCCL is called with no driver, it fails and never recovers.
  runtime::bind();
  NcclLibrary::load();
}

int Communicator::version() {
  int version = 0;
  NcclLibrary::load().ncclGetVersion(&version);
  return version;
}

Communicator::Id Communicator::fresh_id() {
  ncclUniqueId id = {};
  check(NcclLibrary::load().ncclGetUniqueId(&id), "ncclGetUniqueId");
  return std::bit_cast<Id>(id);
}

void Communicator::abort(std::span<const std::shared_ptr<Communicator>> all) {
  std::vector<ncclComm_t> handles;
  for (const auto& each : all) {
    const std::lock_guard lock(each->mutex_);
    each->aborted_ = true;
    if (void* handle = std::exchange(each->handle_, nullptr)) {
      handles.push_back(static_cast<ncclComm_t>(handle));
    }
  }
  if (handles.empty()) return;
  const NcclLibrary& nccl = NcclLibrary::load();
  // Even in a group, ncclCommAbort waits for its communicator's pending launch. That launch can be
  // blocked in CUDA behind the kernel of another communicator. So communicators with no pending
  // launch are aborted first, which ends their kernels.
  std::ranges::stable_partition(handles, [&](ncclComm_t handle) {
    ncclResult_t state = ncclSuccess;
    nccl.ncclCommGetAsyncError(handle, &state);
    return state != ncclInProgress;
  });
  nccl.ncclGroupStart();
  for (ncclComm_t handle : handles) nccl.ncclCommAbort(handle);
  for (const auto& each : all) each->launching_ = false;
  // Without a current device, ncclGroupEnd would create a context on device 0. Setting the device
  // can block behind running kernels, so it is done only now that they have been told to end.
  runtime::bind_regardless();
  if (const ncclResult_t result = nccl.ncclGroupEnd(); result != ncclSuccess) {
    log::warning("NCCL's abort may have leaked memory: {}", nccl.ncclGetErrorString(result));
  }
}

void Communicator::connect(const Id& id, int size, Rank rank, const DeviceTuning& tuning) {
  const auto lock = lock_unless_aborted();
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  if (tuning.min_ctas != 0) config.minCTAs = tuning.min_ctas;
  if (tuning.max_ctas != 0) config.maxCTAs = tuning.max_ctas;
  if (tuning.cga_cluster_size != 0) config.cgaClusterSize = tuning.cga_cluster_size;
  ncclComm_t handle = nullptr;
  const ncclResult_t result = NcclLibrary::load().ncclCommInitRankConfig(
      &handle, size, std::bit_cast<ncclUniqueId>(id), rank, &config);
  handle_ = handle;  // Even a communicator that failed to start has to be aborted.
  check(result, "ncclCommInitRankConfig");
}

void Communicator::issue(std::span<const detail::Operation> calls, CudaStream stream) {
  const auto lock = lock_unless_aborted();
  const NcclLibrary& nccl = NcclLibrary::load();
  check(nccl.ncclGroupStart(), "ncclGroupStart");
  ncclResult_t result = ncclSuccess;
  for (const detail::Operation& call : calls) {
    result = add_to_group(call, static_cast<ncclComm_t>(handle_),
                          static_cast<cudaStream_t>(stream.handle));
    if (result != ncclSuccess && result != ncclInProgress) break;
  }
  // End the group even after an error, or it would swallow this thread's later NCCL calls.
  const ncclResult_t ended = nccl.ncclGroupEnd();
  launching_ = ended == ncclInProgress;
  check(result, "NCCL");
  check(ended, "ncclGroupEnd");
}

bool Communicator::ready() {
  const auto lock = lock_unless_aborted();
  if (handle_ == nullptr) return false;
  ncclResult_t state = ncclSuccess;
  const ncclResult_t result =
      NcclLibrary::load().ncclCommGetAsyncError(static_cast<ncclComm_t>(handle_), &state);
  if (state != ncclInProgress) launching_ = false;
  check(result, "ncclCommGetAsyncError");
  check(state, "NCCL");
  if (state == ncclSuccess) connected_ = true;
  return state == ncclSuccess;
}

std::unique_lock<std::mutex> Communicator::lock_unless_aborted() {
  std::unique_lock lock(mutex_);
  if (aborted_) throw NcclError(NcclError::Kind::link, "the communicator has been aborted");
  return lock;
}

}  // namespace regroup::device
