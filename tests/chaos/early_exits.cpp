// The ranks of these programs wait for each other through files, because the library's operations
// are what is being tested.

#include "tests/chaos/early_exits.hpp"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <fstream>
#include <iostream>
#include <map>
#include <thread>

namespace regroup::chaos {
namespace {

using namespace std::chrono_literals;
using Message = std::vector<float>;

/// More elements than the transports can buffer.
constexpr std::size_t long_message = std::size_t{1} << 21;

void poll_until(const std::function<bool()>& condition) {
  while (!condition()) std::this_thread::sleep_for(1ms);  // The test has the deadline.
}

void mark(const std::string& name) { std::ofstream(name).flush(); }

void await_mark(const std::string& name) {
  poll_until([&] { return ::access(name.c_str(), F_OK) == 0; });
}

void print(const std::string& line) { std::cout << line << std::endl; }

void count_ranks(const Group& group) {
  std::array ranks{1};
  group.all_reduce(ranks);
  print("group " + group.name() + " counts " + std::to_string(ranks[0]));
}

/// Runs `wait`, which a fault must abort. Prints the group that it waited in, recovers, and prints
/// whom the recovery blames.
void recover_from(Job& job, const std::function<void()>& wait) {
  try {
    wait();
  } catch (const StepAborted& aborted) {
    print("aborted in group " + aborted.fault().group);
  }
  print("recovered, as " + to_string(job.recover().fault));
}

/// Waits in a barrier of `group`, and creates a file once the barrier has started. So rank 0 can be
/// sure that this rank is in the operation.
void wait_in(Job& job, const Group& group) {
  recover_from(job, [&] {
    Work work = group.batch().barrier().start();
    mark("waiting-" + std::to_string(job.rank()));
    work.wait();
  });
}

void await_waiters() {
  for (const char* name : {"waiting-1", "waiting-2"}) await_mark(name);
}

void exit_from_two_groups(Job& job) {
  const std::array pairs{job.group({0, 1}), job.group({0, 2})};
  for (const Group& pair : pairs) {
    if (pair.is_member()) pair.barrier();
  }
  if (job.rank() == 0) {
    await_waiters();
    ::_exit(0);
  }
  wait_in(job, pairs.at(job.rank() - 1));
  count_ranks(job.world());
}

/// Rank 2 joins the subgroup only when the recovery has made it rank 1.
void leave_before_a_subgroup(Job& job, bool finishes) {
  const Group subgroup = job.group({0, 1});
  if (job.rank() == 0) {
    await_waiters();
    if (finishes) return;
    ::_exit(0);
  }
  wait_in(job, job.rank() == 1 ? subgroup : job.world());
  count_ranks(subgroup);
}

bool is_asleep(pid_t thread) {
  std::string status;
  std::getline(std::ifstream("/proc/self/task/" + std::to_string(thread) + "/stat"), status);
  return status.find(") S ") != std::string::npos;
}

/// Neither rank calls what the other waits for.
void abort_from_another_thread(Job& job) {
  const Group world = job.world();
  world.barrier();
  std::array<float, 1> value{};
  if (job.rank() == 1) {
    recover_from(job, [&] {
      Work work = world.batch().recv(value, 0).start();
      mark("waiting-1");
      work.wait();
    });
  } else {
    await_mark("waiting-1");
    const std::jthread watchdog([&job, waiter = ::gettid()] {
      poll_until([&] { return is_asleep(waiter); });
      job.abort("the watchdog barked");
    });
    recover_from(job, [&] { world.all_reduce(value); });
  }
  count_ranks(world);
}

/// Waits for each request on a thread of its own. Returns how many were aborted.
int await_all(std::vector<Work>& requests) {
  std::atomic<int> aborted = 0;
  std::vector<std::jthread> waiters;
  waiters.reserve(requests.size());
  for (Work& request : requests) {
    waiters.emplace_back([&] {
      try {
        request.wait();
      } catch (const StepAborted&) {
        ++aborted;
      }
    });
  }
  waiters.clear();
  return aborted;
}

/// Rank 2 is killed in its send. Rank 0 has requests for that message, for later ones, for one of
/// rank 1's, and for a collective. A request that outlived the fault would take the message that
/// rank 1 sends after the recovery.
void lose_a_sender(Job& job) {
  const Group world = job.world();
  Message message(long_message, static_cast<float>(job.rank()));
  if (job.rank() == 2) {
    for (const char* name : {"waiting-0", "waiting-1"}) await_mark(name);
    return world.send(message, 0);
  }
  if (job.rank() == 1) {
    wait_in(job, job.group("dp"));
    return world.send(message, 0);
  }

  std::vector<Message> buffers(5, message);
  std::vector<Work> requests;
  for (const Rank sender : {2, 2, 2, 1}) {
    requests.push_back(world.batch().recv(buffers[requests.size()], sender).start());
  }
  requests.push_back(world.batch().all_reduce(buffers.back()).start());
  mark("waiting-0");
  print(std::to_string(await_all(requests)) + " of 5 requests were aborted");

  const Message untouched(long_message, 7);
  std::ranges::fill(buffers, untouched);
  job.recover();
  world.recv(message, 1);
  if (message == Message(long_message, 1) && std::ranges::all_of(requests, &Work::done) &&
      std::ranges::count(buffers, untouched) == std::ssize(buffers)) {
    print("none of them came back");
  }
}

/// Rank 2 sends and returns. It stays in ~Job() for the operation timeout, and the other ranks go
/// on only after it has exited.
void exit_after_the_last_send(Job& job) {
  const Group world = job.world();
  const Group rest = job.group({0, 1});
  std::array sender{::getpid()};
  Message message(long_message / 8, static_cast<float>(job.rank()));
  world.broadcast(sender, 2);
  if (job.rank() == 2) return world.send(message, 0);
  if (job.rank() == 0) world.recv(message, 2);
  if (message == Message(message.size(), 2)) print("the message is whole");
  poll_until([&] { return ::kill(sender[0], 0) != 0; });
  count_ranks(rest);
}

void outlast_rank_zero(Job& job) {
  if (job.rank() == 0) return;
  await_mark("finish");
  mark("saved-" + std::to_string(job.rank()));
}

void fail_after_the_steps(Job& job) {
  job.run(2, [](Step&) {});
  if (job.rank() == 0) {
    await_mark("returned");
    throw std::runtime_error("cannot save the model");
  }
  mark("returned");
  await_mark("finish");
}

/// Rank 1 may still be in the last vote of its run() when the failure reaches it.
void fail_right_after_the_steps(Job& job) {
  job.run(2, [](Step&) {});
  if (job.rank() == 0) throw std::runtime_error("cannot save the model");
}

}  // namespace

void run_early_exit(Job& job, const std::string& name) {
  const std::map<std::string, std::function<void(Job&)>> programs{
      {"two-groups", exit_from_two_groups},
      {"exit-before-subgroup", [](Job& own) { leave_before_a_subgroup(own, false); }},
      {"finish-before-subgroup", [](Job& own) { leave_before_a_subgroup(own, true); }},
      {"watchdog", abort_from_another_thread},
      {"lost-sender", lose_a_sender},
      {"last-send", exit_after_the_last_send},
      {"late-save", outlast_rank_zero},
      {"failed-save", fail_after_the_steps},
      {"failed-save-at-once", fail_right_after_the_steps},
  };
  programs.at(name)(job);
}

}  // namespace regroup::chaos
