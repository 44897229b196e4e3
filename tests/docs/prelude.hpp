// The names that the C++ samples take for granted.
#pragma once

#include <algorithm>
#include <cstdio>
#include <regroup/regroup.hpp>

struct Microbatch {};

struct Data {
  Microbatch batch(regroup::MicrobatchId id);
  std::string current_file();
};

struct Model {
  std::vector<regroup::Parameter> parameters();
  double backward(Microbatch microbatch, std::uint64_t seed);
  std::span<const float> gradients();
  std::span<const float> gradients(Microbatch microbatch, std::uint64_t seed);
  void zero_grad_buffers();
};

extern regroup::Job job;
extern regroup::Group pp;
extern regroup::Rank next;
extern regroup::ReplicaOptimizer optimizer;
extern regroup::Buffer param_buffer, grad_buffer;
extern std::vector<regroup::Parameter> parameters;
extern std::vector<float> activations, bias, bucket, gradients, weight;
extern std::size_t columns, count, offset, rows;
extern std::int64_t steps;
extern std::string name;
extern float* device_pointer;
extern void* my_cuda_stream;
extern Data data;
extern Model model;

void add_gradient(regroup::MicrobatchId id, std::uint64_t seed, std::span<float> gradient);
void descend(std::span<float> weights, std::span<const float> gradient);
void train(regroup::Step& step);
void build_index();
void evaluate();
void save();

// A lambda can capture only what is local.
#define LOCALS Data* loader
