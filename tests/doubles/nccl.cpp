// A double of NCCL, with the worst behaviour that NCCL's source allows. Launches reach their stream
// only after some polls. Sums are not in rank order, and min and max drop NaNs. A dead peer makes
// kernels spin. An aborted kernel leaves garbage, on this rank and on its peers, and reports
// success. A communicator's kernels run in the order of their launch, whatever their streams.

#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <map>
#include <memory>
#include <set>
#include <thread>
#include <utility>

#include "regroup/operations.hpp"
#include "src/kernels/reduce.hpp"
#include "tests/doubles/machine.hpp"
#include "tests/doubles/peer_sockets.hpp"

using namespace doubles;
using regroup::DataType;
using regroup::ReduceOp;
using regroup::detail::Kind;

struct ncclComm {
  ncclComm(int ranks, int own_rank) : size(ranks), rank(own_rank), sockets(size, rank, aborted) {}

  const int size;
  const int rank;
  bool blocking = true;
  std::atomic<bool> aborted = false;
  std::atomic<bool> in_use = false;
  std::atomic<ncclResult_t> state = ncclInProgress;
  PeerSockets sockets;
  std::atomic<bool> is_connecting = true;
  std::function<void()> launch;  // The pending launch, which is held back for some polls.
  Stream* launch_stream = nullptr;
  int polls = 0;
  std::set<Stream*> streams;
  Stream* last_stream = nullptr;  // Where its latest kernel lies.
  std::uint64_t last_position = 0;
};

namespace {

struct Call {
  Kind kind;
  const void* input;
  void* output;
  std::size_t count;
  ncclDataType_t type;
  ncclRedOp_t op;
  int peer;
  ncclComm* comm;
  cudaStream_t stream;
};

std::atomic<int> blocked_launches = 0;

thread_local bool has_polled = true;  // Since this thread last began a communicator.
thread_local int group_depth = 0;
thread_local std::vector<Call> grouped_calls;
thread_local std::vector<ncclComm*> grouped_aborts;

/// Marks a communicator as in use, and ends the process if another thread is using it or if it has
/// been aborted. The double never frees a handle, so that it can detect the latter.
class Use {
 public:
  explicit Use(ncclComm* comm) : comm_(comm) {
    if (comm->aborted) misuse("a communicator was used after its abort");
    if (comm->in_use.exchange(true)) misuse("two threads used one communicator at once");
  }
  Use(const Use&) = delete;
  Use& operator=(const Use&) = delete;
  ~Use() { comm_->in_use = false; }

 private:
  ncclComm* comm_;
};

DataType type_of(ncclDataType_t type) {
  switch (type) {
    case ncclInt8: return DataType::int8;
    case ncclUint8: return DataType::uint8;
    case ncclInt32: return DataType::int32;
    case ncclInt64: return DataType::int64;
    case ncclFloat16: return DataType::float16;
    case ncclFloat32: return DataType::float32;
    case ncclFloat64: return DataType::float64;
    case ncclBfloat16: return DataType::bfloat16;
    default: misuse("a type that Regroup does not have");
  }
}

ReduceOp op_of(ncclRedOp_t op) {
  switch (op) {
    case ncclSum: return ReduceOp::sum;
    case ncclProd: return ReduceOp::prod;
    case ncclMax: return ReduceOp::max;
    case ncclMin: return ReduceOp::min;
    case ncclAvg: return ReduceOp::avg;
    default: misuse("an operator that Regroup does not have");
  }
}

/// One NCCL call, as direct messages between the ranks and the arithmetic that follows them.
class Plan {
 public:
  explicit Plan(const Call& call)
      : call_(call), self_(call.comm->rank), block_(call.count * size_of(type_of(call.type))) {
    const int size = call.comm->size;
    const bool is_root = call.peer == self_;
    const bool reads = call.kind != Kind::recv && (call.kind != Kind::broadcast || is_root);
    const bool writes = call.kind != Kind::send && (call.kind != Kind::reduce || is_root);
    if (reads) input_ = span_of(call.input, call.kind == Kind::reduce_scatter ? size : 1);
    if (writes) output_ = span_of(call.output, call.kind == Kind::all_gather ? size : 1);
  }

  void add_to(std::vector<Message>& sends, std::vector<Message>& recvs) {
    for (int peer = 0; peer < call_.comm->size; ++peer) {
      if (receives_from(self_, peer)) terms_.emplace_back(block_);
    }
    auto term = terms_.begin();
    for (int peer = 0; peer < call_.comm->size; ++peer) {
      const std::size_t offset = call_.kind == Kind::reduce_scatter ? peer * block_ : 0;
      if (peer == self_) {
        if (receives_from(self_, peer))
          std::ranges::copy(input_.subspan(offset, block_), term++->begin());
        continue;
      }
      if (receives_from(peer, self_)) sends.push_back({peer, input_.subspan(offset, block_)});
      if (receives_from(self_, peer)) recvs.push_back({peer, *term++});
    }
  }

  void finish() {
    if (terms_.empty()) return;
    if (call_.kind == Kind::all_gather || terms_.size() == 1) {
      auto to = output_.begin();
      for (const auto& term : terms_) to = std::ranges::copy(term, to).out;
      return;
    }
    if (call_.type == ncclFloat32 && (call_.op == ncclMin || call_.op == ncclMax)) drop_nans();
    std::vector<const void*> backwards;
    for (const auto& term : terms_) backwards.insert(backwards.begin(), term.data());
    regroup::kernels::reduce(backwards, output_.data(), call_.count, type_of(call_.type),
                             op_of(call_.op));
  }

  void spoil() { std::ranges::fill(output_, std::byte{0x3c}); }

 private:
  std::span<std::byte> span_of(const void* address, int blocks) const {
    auto* bytes = static_cast<std::byte*>(const_cast<void*>(address));
    return {device_memory(bytes, blocks * block_), blocks * block_};
  }

  bool receives_from(int receiver, int sender) const {
    switch (call_.kind) {
      case Kind::send: return sender == self_ && receiver == call_.peer;
      case Kind::recv: return receiver == self_ && sender == call_.peer;
      case Kind::broadcast: return sender == call_.peer;
      case Kind::reduce: return receiver == call_.peer;
      default: return true;
    }
  }

  void drop_nans() {
    for (auto& term : terms_) {
      for (float& value : std::span(reinterpret_cast<float*>(term.data()), call_.count)) {
        if (std::isnan(value)) value = call_.op == ncclMin ? INFINITY : -INFINITY;
      }
    }
  }

  Call call_;
  int self_;
  std::size_t block_;
  std::span<std::byte> input_;
  std::span<std::byte> output_;
  std::vector<std::vector<std::byte>> terms_;
};

[[noreturn]] void hang() {
  for (;;) ::pause();
}

void run_kernel(ncclComm& comm, const std::vector<Call>& calls, bool gives_garbage) {
  std::vector<Plan> plans(calls.begin(), calls.end());
  std::vector<Message> sends;
  std::vector<Message> recvs;
  for (Plan& plan : plans) plan.add_to(sends, recvs);

  PeerSockets::Result result = PeerSockets::Result::aborted;
  if (gives_garbage) {
    comm.sockets.give_up();
    comm.sockets.wait_until_a_peer_took_garbage();
    comm.state = ncclRemoteError;
    while (!comm.aborted) ::usleep(500);
  } else if (!comm.aborted) {
    result = comm.sockets.move(sends, recvs);
  }
  if (result == PeerSockets::Result::garbage) print_line("garbage, with success");
  if (result != PeerSockets::Result::done && injector.hang_abort) hang();
  for (Plan& plan : plans) result == PeerSockets::Result::done ? plan.finish() : plan.spoil();
}

ncclResult_t launch(std::vector<Call> calls) {
  ncclComm& comm = *calls.front().comm;
  Stream& stream = Stream::of(calls.front().stream);
  for (const Call& call : calls) {
    if (call.comm != &comm || call.stream != calls.front().stream) {
      misuse("the double takes one communicator and one stream in a group");
    }
  }
  const Use use(&comm);
  const bool gives_garbage = injector.launch();
  if (sticky_error != CUDA_SUCCESS) return comm.state = ncclUnhandledCudaError;
  comm.streams.insert(&stream);
  has_new_work = true;
  const int blocked = stream.is_full() ? 1 : 0;
  blocked_launches += blocked;
  comm.launch = [&comm, &stream, calls = std::move(calls), gives_garbage, blocked] {
    comm.last_position = stream.push([&comm, calls, gives_garbage,
                                      earlier = std::exchange(comm.last_stream, &stream),
                                      position = comm.last_position] {
      if (earlier != nullptr) earlier->wait_for(position);
      run_kernel(comm, calls, gives_garbage);
    });
    blocked_launches -= blocked;
  };
  comm.launch_stream = &stream;
  comm.polls = 0;
  if (!comm.blocking) return ncclInProgress;
  std::exchange(comm.launch, nullptr)();
  return ncclSuccess;
}

/// The second half of an abort. It waits for the communicator's streams, and so also for the
/// kernels of other communicators on those streams.
void clean_up(ncclComm& comm) {
  if (injector.hang_abort) {
    print_line("the abort hangs");
    hang();
  }
  comm.is_connecting.wait(true);
  comm.sockets.give_up();
  if (const unsigned milliseconds = injector.abort_milliseconds.exchange(0)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(milliseconds));
    print_line("the slow abort has ended");
  }
  for (Stream* stream : comm.streams) stream->synchronize();
  comm.sockets.close();
}

ncclResult_t add(const Call& call) {
  ncclComm& comm = *call.comm;
  if (call.kind == Kind::send || call.kind == Kind::recv) ++counts.nccl_messages;
  {
    const Use use(&comm);
    const bool to_self =
        (call.kind == Kind::send || call.kind == Kind::recv) && call.peer == comm.rank;
    if (comm.state == ncclInProgress || comm.launch || call.peer < 0 || call.peer >= comm.size ||
        to_self) {
      comm.state = ncclInvalidArgument;
    }
    if (comm.state != ncclSuccess) return comm.state;
  }
  ncclGroupStart();
  if (call.count != 0) grouped_calls.push_back(call);
  return ncclGroupEnd();
}

}  // namespace

/// For tests: how many launches are waiting for a full stream.
extern "C" int doubles_blocked_launches() { return blocked_launches; }

/// DOUBLES_NCCL_VERSION gives a process another version.
ncclResult_t ncclGetVersion(int* version) {
  const char* other = std::getenv("DOUBLES_NCCL_VERSION");
  *version = other != nullptr ? std::stoi(other) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t /*result*/) { return "an error of the double"; }

const char* ncclGetLastError(ncclComm_t /*comm*/) { return ""; }

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  *id = {};
  ("regroup-double-" + regroup::random_key()).copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  static std::mutex mutex;
  static auto& made = *new std::map<std::pair<std::string, int>, std::unique_ptr<ncclComm>>;
  if (sticky_error != CUDA_SUCCESS) return ncclUnhandledCudaError;
  std::unique_lock lock(mutex);
  const auto [entry, is_fresh] =
      made.try_emplace({id.internal, rank}, std::make_unique<ncclComm>(size, rank));
  if (!is_fresh) misuse("an id was used twice");
  lock.unlock();
  ++counts.communicators;
  if (std::exchange(has_polled, false)) ++counts.communicator_rounds;

  ncclComm& comm = *(*handle = entry->second.get());
  if (config != nullptr && config->maxCTAs > 0) counts.max_ctas = config->maxCTAs;
  comm.blocking = config == nullptr || config->blocking != 0;
  regroup::start_thread("double-init", [&comm, name = entry->first.first] {
    comm.state = comm.sockets.connect(name) ? ncclSuccess : ncclSystemError;
    comm.is_connecting = false;
    comm.is_connecting.notify_all();
  }).detach();
  if (!comm.blocking) return ncclInProgress;
  comm.is_connecting.wait(true);
  return comm.state;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* state) {
  const Use use(comm);
  has_polled = true;
  if (comm->launch && !comm->launch_stream->is_full() && ++comm->polls == 2) {
    std::exchange(comm->launch, nullptr)();
  }
  *state = comm->state == ncclSuccess && comm->launch ? ncclInProgress : comm->state.load();
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm) {
  {
    const Use use(comm);
    comm->aborted = true;
  }
  if (comm->launch) {  // NCCL joins the thread that launches, and does not stop it.
    while (comm->launch_stream->is_full()) ::usleep(500);
    std::exchange(comm->launch, nullptr)();
  }
  ncclGroupStart();
  grouped_aborts.push_back(comm);
  return ncclGroupEnd();
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  if (--group_depth > 0) return ncclSuccess;
  for (ncclComm* comm : std::exchange(grouped_aborts, {})) clean_up(*comm);
  if (!grouped_calls.empty()) ++counts.nccl_launches;
  return grouped_calls.empty() ? ncclSuccess : launch(std::exchange(grouped_calls, {}));
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::all_reduce, input, output, count, type, op, 0, comm, stream});
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::reduce, input, output, count, type, op, root, comm, stream});
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::broadcast, input, output, count, type, ncclSum, root, comm, stream});
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::all_gather, input, output, count, type, ncclSum, 0, comm, stream});
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::reduce_scatter, input, output, count, type, op, 0, comm, stream});
}

ncclResult_t ncclSend(const void* input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add({Kind::send, input, nullptr, count, type, ncclSum, peer, comm, stream});
}

ncclResult_t ncclRecv(void* output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add({Kind::recv, nullptr, output, count, type, ncclSum, peer, comm, stream});
}
