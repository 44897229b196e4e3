#include <memory>

#include "adapters/c_api/handles.hpp"

using namespace regroup;
using namespace regroup::c_api;

namespace {

ReduceOp op_of(regroup_op op) {
  static_assert(REGROUP_AVG == static_cast<int>(ReduceOp::avg));
  require(static_cast<unsigned>(op) <= REGROUP_AVG, "{} is no regroup_op", static_cast<int>(op));
  return static_cast<ReduceOp>(op);
}

/// Calls `operation` with the group's open batch, or with the group itself if no batch is open. A
/// failure discards the batch.
template <class Operation>
regroup_status submit(regroup_group* handle, Operation operation) {
  const regroup_status status = guard([&] {
    if (given(handle, "the group")->batch) {
      operation(*handle->batch);
    } else {
      operation(handle->group);
    }
  });
  if (status != REGROUP_OK && handle != nullptr) handle->batch.reset();
  return status;
}

/// The size of a buffer that holds `count` elements for each rank of the group.
std::size_t for_all(const regroup_group* handle, std::size_t count) {
  std::size_t total = 0;
  require(!__builtin_mul_overflow(count, handle->group.size(), &total),
          "a count of {} is too large", count);
  return total;
}

/// The size of a buffer that only the root passes: `count` on the root, and 0 on other ranks.
std::size_t at_root(const regroup_group* handle, int root, std::size_t count) {
  return handle->group.rank() == root ? count : 0;
}

/// The counts of an uneven operation: one for each rank, their sum, and this rank's own count.
struct Blocks {
  Blocks(const regroup_group* handle, const std::size_t* list)
      : counts(given(list, "the list of counts"), handle->group.size()) {
    for (const std::size_t count : counts) {
      require(!__builtin_add_overflow(total, count, &total), "the counts are too large");
    }
    if (handle->group.is_member()) own = counts[handle->group.rank()];
  }

  Counts counts;
  std::size_t total = 0;
  std::size_t own = 0;
};

}  // namespace

int regroup_group_rank(const regroup_group* group) { return group->group.rank(); }
int regroup_group_size(const regroup_group* group) { return group->group.size(); }

regroup_status regroup_barrier(regroup_group* group) {
  return submit(group, [](auto& to) { to.barrier(); });
}

regroup_status regroup_all_reduce(const void* input, void* output, size_t count, regroup_type type,
                                  regroup_op op, regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) {
    to.all_reduce(buffer(input, count, type, stream), buffer(output, count, type, stream),
                  op_of(op));
  });
}

regroup_status regroup_reduce(const void* input, void* output, size_t count, regroup_type type,
                              regroup_op op, int root, regroup_group* group,
                              regroup_stream stream) {
  return submit(group, [&](auto& to) {
    to.reduce(buffer(input, count, type, stream),
              buffer(output, at_root(group, root, count), type, stream), root, op_of(op));
  });
}

regroup_status regroup_broadcast(void* values, size_t count, regroup_type type, int root,
                                 regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) { to.broadcast(buffer(values, count, type, stream), root); });
}

regroup_status regroup_all_gather(const void* input, void* output, size_t count, regroup_type type,
                                  regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) {
    to.all_gather(buffer(input, count, type, stream),
                  buffer(output, for_all(group, count), type, stream));
  });
}

regroup_status regroup_reduce_scatter(const void* input, void* output, size_t count,
                                      regroup_type type, regroup_op op, regroup_group* group,
                                      regroup_stream stream) {
  return submit(group, [&](auto& to) {
    to.reduce_scatter(buffer(input, for_all(group, count), type, stream),
                      buffer(output, count, type, stream), op_of(op));
  });
}

regroup_status regroup_gather(const void* input, void* output, size_t count, regroup_type type,
                              int root, regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) {
    to.gather(buffer(input, count, type, stream),
              buffer(output, at_root(group, root, for_all(group, count)), type, stream), root);
  });
}

regroup_status regroup_scatter(const void* input, void* output, size_t count, regroup_type type,
                               int root, regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) {
    to.scatter(buffer(input, at_root(group, root, for_all(group, count)), type, stream),
               buffer(output, count, type, stream), root);
  });
}

regroup_status regroup_all_to_all(const void* input, void* output, size_t count, regroup_type type,
                                  regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) {
    const std::size_t total = for_all(group, count);
    to.all_to_all(buffer(input, total, type, stream), buffer(output, total, type, stream));
  });
}

regroup_status regroup_send(const void* values, size_t count, regroup_type type, int peer,
                            regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) { to.send(buffer(values, count, type, stream), peer); });
}

regroup_status regroup_recv(void* values, size_t count, regroup_type type, int peer,
                            regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) { to.recv(buffer(values, count, type, stream), peer); });
}

regroup_status regroup_all_gather_v(const void* input, void* output, const size_t* counts,
                                    regroup_type type, regroup_group* group,
                                    regroup_stream stream) {
  return submit(group, [&](auto& to) {
    const Blocks blocks(group, counts);
    to.all_gather(buffer(input, blocks.own, type, stream),
                  buffer(output, blocks.total, type, stream), blocks.counts);
  });
}

regroup_status regroup_reduce_scatter_v(const void* input, void* output, const size_t* counts,
                                        regroup_type type, regroup_op op, regroup_group* group,
                                        regroup_stream stream) {
  return submit(group, [&](auto& to) {
    const Blocks blocks(group, counts);
    to.reduce_scatter(buffer(input, blocks.total, type, stream),
                      buffer(output, blocks.own, type, stream), blocks.counts, op_of(op));
  });
}

regroup_status regroup_all_to_all_v(const void* input, const size_t* input_counts, void* output,
                                    const size_t* output_counts, regroup_type type,
                                    regroup_group* group, regroup_stream stream) {
  return submit(group, [&](auto& to) {
    const Blocks sent(group, input_counts);
    const Blocks received(group, output_counts);
    to.all_to_all(buffer(input, sent.total, type, stream),
                  buffer(output, received.total, type, stream), sent.counts, received.counts);
  });
}

regroup_status regroup_batch_begin(regroup_group* group) {
  return guard([&] {
    require(!given(group, "the group")->batch, "the group already has a batch open");
    group->batch = group->group.batch();
  });
}

regroup_status regroup_batch_end(regroup_group* group, regroup_work** work) {
  return guard([&] {
    if (work != nullptr) *work = nullptr;
    require(given(group, "the group")->batch.has_value(), "the group has no batch open");
    Batch batch = *std::exchange(group->batch, std::nullopt);
    if (work == nullptr) return batch.run();
    *work = new regroup_work{batch.start()};
  });
}

regroup_status regroup_wait(regroup_work* work) {
  return guard([&] { std::unique_ptr<regroup_work>(given(work, "the work"))->work.wait(); });
}
