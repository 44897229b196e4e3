#pragma once

#include <cstddef>
#include <new>
#include <span>
#include <vector>

namespace train {

/// Vector code may sum in an order that depends on an address's alignment. With every matrix
/// aligned alike, the same inputs give the same bits in every process.
template <class T>
struct AlignedAllocator {
  using value_type = T;
  static constexpr std::align_val_t alignment{64};

  AlignedAllocator() = default;
  template <class U>
  explicit AlignedAllocator(const AlignedAllocator<U>& /*other*/) {}

  T* allocate(std::size_t n) { return static_cast<T*>(::operator new(n * sizeof(T), alignment)); }
  void deallocate(T* data, std::size_t /*n*/) { ::operator delete(data, alignment); }
  bool operator==(const AlignedAllocator&) const = default;
};

using AlignedFloats = std::vector<float, AlignedAllocator<float>>;

/// Row-major floats that belong to someone else.
struct MatrixView {
  const float* data = nullptr;
  std::size_t rows = 0;
  std::size_t cols = 0;
};

/// Row-major floats, zero at first. Activations have a row for each token, possibly none.
/// With data() and size() it converts to a regroup::Buffer.
class Matrix {
 public:
  Matrix() = default;
  Matrix(std::size_t rows, std::size_t cols) : rows_(rows), cols_(cols), values_(rows * cols) {}

  std::size_t rows() const { return rows_; }
  std::size_t cols() const { return cols_; }
  std::size_t size() const { return values_.size(); }
  float* data() { return values_.data(); }
  const float* data() const { return values_.data(); }

  float& operator[](std::size_t i) { return values_[i]; }
  float operator[](std::size_t i) const { return values_[i]; }
  float& operator()(std::size_t r, std::size_t c) { return values_[r * cols_ + c]; }
  float operator()(std::size_t r, std::size_t c) const { return values_[r * cols_ + c]; }
  std::span<float> row(std::size_t r) { return {data() + r * cols_, cols_}; }
  std::span<const float> row(std::size_t r) const { return {data() + r * cols_, cols_}; }
  operator MatrixView() const { return {data(), rows_, cols_}; }

  Matrix copy_rows(std::size_t first, std::size_t count) const;
  void paste_rows(std::size_t first, const Matrix& source);

  /// Element by element.
  Matrix& operator+=(const Matrix& other);
  Matrix& operator*=(const Matrix& other);

 private:
  std::size_t rows_ = 0;
  std::size_t cols_ = 0;
  AlignedFloats values_;
};

float dot(std::span<const float> a, std::span<const float> b);

/// A matrix of one row, which is the sum of all rows.
Matrix sum_rows(const Matrix& matrix);

/// Turns logits into probabilities, and returns the log of the sum of their exponentials.
float softmax(std::span<float> logits);

}  // namespace train
