#pragma once

#include <cstddef>
#include <functional>
#include <string>
#include <thread>
#include <utility>

namespace regroup {

/// Throws std::system_error for errno, with a message like "`what`: No space left on device".
[[noreturn]] void throw_errno(const std::string& what);

/// Owns a file descriptor.
class Fd {
 public:
  Fd() = default;
  explicit Fd(int fd) noexcept : fd_(fd) {}
  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Fd& operator=(Fd other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Fd();

  int get() const noexcept { return fd_; }
  int release() noexcept { return std::exchange(fd_, -1); }
  explicit operator bool() const noexcept { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

/// Owns a range from mmap.
class Mapping {
 public:
  Mapping() = default;
  Mapping(void* data, std::size_t bytes) noexcept : data_(data), bytes_(bytes) {}
  Mapping(Mapping&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), bytes_(std::exchange(other.bytes_, 0)) {}
  Mapping& operator=(Mapping other) noexcept {
    std::swap(data_, other.data_);
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~Mapping();

  std::byte* data() const noexcept { return static_cast<std::byte*>(data_); }
  std::size_t size() const noexcept { return bytes_; }

 private:
  void* data_ = nullptr;
  std::size_t bytes_ = 0;
};

/// Starts a thread with asynchronous signals blocked, so that they go to the application's threads.
/// `name` has at most 15 characters.
std::thread start_thread(const char* name, std::function<void()> body);

/// 128 bits from the kernel's generator, in hexadecimal.
std::string random_key();

/// Equal for two processes only if they can open each other's descriptors and reach each other over
/// loopback: the same kernel, user, and process and network namespaces.
std::string machine_id();

/// gettid(), which the wheel's glibc lacks.
int kernel_thread_id() noexcept;

}  // namespace regroup
